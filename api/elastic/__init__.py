"""Training that grows, shrinks and survives crashes.

Names load on first use, so that a job of fixed size does not pay for them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kungfu.elastic._run import run
    from kungfu.elastic._state import PerRank, State
    from kungfu.elastic.data import Sampler, TaskQueue
    from kungfu.elastic.membership import detached, propose_size

__all__ = ["PerRank", "Sampler", "State", "TaskQueue", "detached", "propose_size", "run"]

_MODULES = {
    "PerRank": "_state",
    "Sampler": "data",
    "State": "_state",
    "TaskQueue": "data",
    "detached": "membership",
    "propose_size": "membership",
    "run": "_run",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'kungfu.elastic' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"kungfu.elastic.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
