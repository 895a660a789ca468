"""KungFu's collectives, and a rank's place in the job, as tensors."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

import kungfu
from kungfu.tensorflow._host_calls import _collectives
from kungfu.tensorflow._host_calls._collectives import Among
from kungfu.tensorflow._host_calls._graph import call, call_for_one, plain_python


@plain_python
def rank() -> Any:
    """Unlike `current_rank`, it is read again each time a `tf.function` runs."""
    return Among().rank()


@plain_python
def cluster_size() -> Any:
    return Among().size()


def peer_info() -> tuple[Any, Any]:
    return rank(), cluster_size()


@plain_python
def barrier() -> None:
    def wait() -> list[Any]:
        kungfu.barrier()
        return []

    call(wait, [], [])


@plain_python
def broadcast(t: Any) -> Any:
    """Rank 0's tensor."""
    return _collectives.broadcast(t, 0, Among())


@plain_python
def all_gather(t: Any) -> Any:
    """Every rank's tensor, stacked along a new first axis."""
    return _collectives.stack(t, Among())


@plain_python
def consensus(t: Any) -> Any:
    """Whether every rank passed the same tensor."""
    t = tf.convert_to_tensor(t)
    if t.dtype == tf.string:
        return call_for_one(lambda x: kungfu.consensus(repr(x.tolist())), [t], tf.bool)
    return call_for_one(kungfu.consensus, [t], tf.bool)


@plain_python
def all_reduce(t: Any, op: str = "sum") -> Any:
    """The sum, avg, min, max or prod of every rank's tensor."""
    return _collectives.all_reduce(t, op, Among())


@plain_python
def group_all_reduce(ts: Iterable[Any]) -> list[Any]:
    """The sums of a list of tensors, in one message for each dtype. None stays None."""
    ts = list(ts)
    present = [t for t in ts if t is not None]
    sums = iter(_collectives.grouped_all_reduce(present, "sum", Among()))
    return [None if t is None else next(sums) for t in ts]


group_nccl_all_reduce = group_all_reduce
