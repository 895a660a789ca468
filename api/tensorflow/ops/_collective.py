"""KungFu's collectives and resizes, and a rank's place in the job, as tensors.

After a resize, broadcast from rank 0.
"""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

import kungfu
from kungfu import python
from kungfu.tensorflow._host_calls import _collectives
from kungfu.tensorflow._host_calls._collectives import CallScope
from kungfu.tensorflow._host_calls._graph import host_call, host_tensor

__all__ = [
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "cluster_size",
    "consensus",
    "group_all_reduce",
    "group_nccl_all_reduce",
    "peer_info",
    "rank",
    "resize",
    "resize_cluster_from_url",
]


def rank() -> Any:
    """This process's rank. Unlike `current_rank`, it is read each time a `tf.function` runs."""
    return CallScope().rank()


def cluster_size() -> Any:
    return CallScope().size()


def peer_info() -> tuple[Any, Any]:
    return rank(), cluster_size()


def barrier() -> None:
    host_call(kungfu.barrier, [])


def broadcast(t: Any) -> Any:
    """Rank 0's tensor."""
    return _collectives.broadcast(t, 0, CallScope())


def all_gather(t: Any) -> Any:
    """Every rank's tensor, stacked along a new first axis."""
    return _collectives.stack(t, CallScope())


def consensus(t: Any) -> Any:
    """Whether every rank passed the same tensor."""
    t = tf.convert_to_tensor(t)
    if t.dtype == tf.string:
        return host_tensor(lambda x: kungfu.consensus(repr(x.tolist())), [t], tf.bool)
    return host_tensor(kungfu.consensus, [t], tf.bool)


def all_reduce(t: Any, op: str = "sum") -> Any:
    """The sum, avg, min, max or prod of every rank's tensor."""
    return _collectives.all_reduce(t, op, CallScope())


def group_all_reduce(ts: Iterable[Any]) -> list[Any]:
    """The sums of a list of tensors, in one message for each dtype. None stays None."""
    ts = list(ts)
    present = [t for t in ts if t is not None]
    sums = iter(_collectives.grouped_all_reduce(present, "sum", CallScope()))
    return [None if t is None else next(sums) for t in ts]


group_nccl_all_reduce = group_all_reduce


def resize(n: Any) -> Any:
    """Resizes the job to rank 0's `n`. Every rank calls it. Gives whether the job changed."""
    return host_tensor(lambda size: python.resize(size.item())[0], [n], tf.bool)


def resize_cluster_from_url() -> tuple[Any, Any]:
    """Makes the change that has been asked for, if any. Gives (changed, detached)."""
    changed, detached = host_call(python.resize, [], [tf.TensorSpec((), tf.bool)] * 2)
    return changed, detached
