"""Runs operations on the C engine: submitting, waiting, deadlines and failure."""

from kungfu.collective._running._engine import Engine
from kungfu.collective._running._shortcut import all_reduce as all_reduce_by_shortcut
from kungfu.collective._running._task import FORKED, Task, run_blocking

__all__ = ["FORKED", "Engine", "Task", "all_reduce_by_shortcut", "run_blocking"]
