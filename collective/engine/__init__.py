"""Runs operations on the C engine: submitting, waiting, deadlines and failure."""

from kungfu.collective.engine._engine import Engine, add_pre_call_hook
from kungfu.collective.engine._shortcut import SHORTCUT_OPERATIONS, run_and_cache
from kungfu.collective.engine._task import FORKED, ON_THE_LOOP, Task

__all__ = [
    "FORKED",
    "ON_THE_LOOP",
    "SHORTCUT_OPERATIONS",
    "Engine",
    "Task",
    "add_pre_call_hook",
    "run_and_cache",
]
