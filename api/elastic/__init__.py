"""Training that grows, shrinks and survives crashes.

`_state` commits and resumes the `_fields`, and `_run` is the loop around the script's training
function. They use `_snapshots` to copy fields, `_shards` for those that ranks hold parts of,
`_checkpoints` to put the copies on disk, `_data` to keep the place in an epoch, and
`kungfu._core.membership` to follow the job's record. Three paths go through them:

- **A commit.** `State.commit` copies the fields over its snapshots. `_run._finish_commit` then has
  the ranks vote on whether to write a checkpoint, and whether the membership changes. A change
  unwinds the training function.
- **A rollback.** A call fails, and `_run._train_in_each_version` asks the worker whether a loss
  is the cause. If so, `State._roll_back` writes the last snapshots into the script's objects.
- **A recovery.** The same loop has the worker form the next version, and picks the survivor with
  the newest commit. `State._sync` hands over its fields, and the function is called again. At the
  job's start, `_sync` first resumes from a checkpoint.

Names load on first use, so that a job of fixed size does not pay for them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kungfu._core.membership import detached
    from kungfu.elastic._data import Sampler, TaskQueue
    from kungfu.elastic._fields import PerRank
    from kungfu.elastic._resizing import propose_size
    from kungfu.elastic._run import run
    from kungfu.elastic._state import State

__all__ = ["PerRank", "Sampler", "State", "TaskQueue", "detached", "propose_size", "run"]

# Where the names are, with the cheapest to import first.
_MODULES = (
    "_core.membership",
    "elastic._resizing",
    "elastic._data",
    "elastic._fields",
    "elastic._state",
    "elastic._run",
)

if not TYPE_CHECKING:

    def __getattr__(name):
        for module in _MODULES if name in __all__ else ():
            if found := getattr(import_module(f"kungfu.{module}"), name, None):
                return globals().setdefault(name, found)
        raise AttributeError(f"module 'kungfu.elastic' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
