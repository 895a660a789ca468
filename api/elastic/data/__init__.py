"""Gives each sample to one committed step of an epoch, whatever happens to the ranks."""

from kungfu.elastic.data._order import epoch_order
from kungfu.elastic.data._sampler import Sampler
from kungfu.elastic.data._source import checking_loops, has_empty_share
from kungfu.elastic.data._task_queue import TaskQueue
from kungfu.elastic.data._weighting import NO_WEIGHT

__all__ = ["NO_WEIGHT", "Sampler", "TaskQueue", "checking_loops", "epoch_order", "has_empty_share"]
