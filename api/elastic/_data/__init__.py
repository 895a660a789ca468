"""Gives each sample to one committed step of an epoch, whatever happens to the ranks.

`_sampler` deals out samples by the plan in `_order`, and `_task_queue` deals out shards. Both
build on `_source`, which checks the script's loop, and compare their data by `_fingerprints`.

Shares can be uneven. `_weighting` checks, with `_autograd`, that the script weights its loss,
and `_empty_batches` lets a torch model train on a share of no samples.
"""

from kungfu.elastic._data._order import EpochPlan as EpochPlan
from kungfu.elastic._data._order import epoch_order as epoch_order
from kungfu.elastic._data._sampler import Sampler as Sampler
from kungfu.elastic._data._sampler import plan_of as plan_of
from kungfu.elastic._data._sampler import unchecked_steps as unchecked_steps
from kungfu.elastic._data._source import has_empty_share as has_empty_share
from kungfu.elastic._data._task_queue import TaskQueue as TaskQueue
