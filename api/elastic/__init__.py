"""Training that grows, shrinks and survives crashes.

Names load on first use, so that a job of fixed size does not pay for them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kungfu._core.membership import detached
    from kungfu.elastic._resizing import propose_size
    from kungfu.elastic._run import run
    from kungfu.elastic._state import PerRank, State
    from kungfu.elastic.data import Sampler, TaskQueue

__all__ = ["PerRank", "Sampler", "State", "TaskQueue", "detached", "propose_size", "run"]

_MODULES = {
    "PerRank": "elastic._state",
    "Sampler": "elastic.data",
    "State": "elastic._state",
    "TaskQueue": "elastic.data",
    "detached": "_core.membership",
    "propose_size": "elastic._resizing",
    "run": "elastic._run",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'kungfu.elastic' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"kungfu.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
