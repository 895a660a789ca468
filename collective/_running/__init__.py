"""Runs operations on the C engine: submitting, waiting, deadlines and failure."""

from kungfu.collective._running._engine import Engine
from kungfu.collective._running._task import FORKED, ON_THE_LOOP, Task, run_blocking, run_task

__all__ = ["FORKED", "ON_THE_LOOP", "Engine", "Task", "run_blocking", "run_task"]
