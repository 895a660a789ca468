"""Training that grows, shrinks and survives crashes.

Names load on first use, so that a job of fixed size does not pay for them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kungfu.elastic._resizing import propose_size
    from kungfu.elastic._run import run
    from kungfu.elastic._sampler import Sampler
    from kungfu.elastic._state import PerRank, State
    from kungfu.elastic._tasks import TaskQueue
    from kungfu.elastic._worker import detached

__all__ = ["PerRank", "Sampler", "State", "TaskQueue", "detached", "propose_size", "run"]

_HOMES = {
    "PerRank": "_state",
    "Sampler": "_sampler",
    "State": "_state",
    "TaskQueue": "_tasks",
    "detached": "_worker",
    "propose_size": "_resizing",
    "run": "_run",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'kungfu.elastic' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"kungfu.elastic.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
