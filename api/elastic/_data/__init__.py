"""Gives each sample to one committed step of an epoch, whatever happens to the ranks.

`_sampler` deals out samples by the plan in `_order`, and `_task_queue` deals out shards. Both
build on `_source`, which checks the script's loop, and compare their data by `_fingerprints`.

Shares can be uneven. `_weighting` checks, with `_autograd`, that the script weights its loss,
and `_empty_batches` lets a torch model train on a share of no samples.
"""

from kungfu.elastic._data._order import EpochPlan, epoch_order
from kungfu.elastic._data._sampler import Sampler, plan_of, unchecked_steps
from kungfu.elastic._data._source import has_empty_share
from kungfu.elastic._data._task_queue import TaskQueue

__all__ = [
    "EpochPlan",
    "Sampler",
    "TaskQueue",
    "epoch_order",
    "has_empty_share",
    "plan_of",
    "unchecked_steps",
]
