"""Runs operations on the C engine: submitting, waiting, deadlines and failure."""

from kungfu.collective.engine._engine import Engine, add_fence
from kungfu.collective.engine._shortcut import HAVE_SHORTCUTS, run_and_learn
from kungfu.collective.engine._task import FORKED, ON_THE_LOOP, Task

__all__ = [
    "FORKED",
    "HAVE_SHORTCUTS",
    "ON_THE_LOOP",
    "Engine",
    "Task",
    "add_fence",
    "run_and_learn",
]
