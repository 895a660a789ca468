"""Horovod's collectives on TensorFlow tensors. Their gradients keep Horovod's scaling.

The `device` options and `ignore_name_scope` have no effect.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

import kungfu
from kungfu.horovod._process_sets import ProcessSet, global_process_set, rank_within, registered
from kungfu.horovod._reduce_ops import Average, scatter_op_name
from kungfu.horovod.keras._compression import Compression
from kungfu.horovod.keras._functions import broadcast_variables, group_getter, reduction_name
from kungfu.tensorflow._host_calls import _collectives
from kungfu.tensorflow._host_calls._collectives import CallScope, as_tensor, is_integral
from kungfu.tensorflow._host_calls._graph import host_tensor

__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]


def _scope(process_set: ProcessSet, name: str | None) -> CallScope:
    return CallScope(group_getter(process_set), name)


def _scaled(x: Any, factor: float) -> Any:
    """`x * factor`, with integers cut towards zero."""
    if factor == 1:
        return x
    return tf.cast(tf.cast(x, tf.float64) * factor, x.dtype) if is_integral(x) else x * factor


def _reduce(
    collective: Callable[[list[Any], str, CallScope], list[Any]],
    tensors: Sequence[Any],
    op: str,
    scope: CallScope,
    compression: Any,
    prescale: float,
    postscale: float,
) -> list[Any]:
    """Compresses, scales and reduces. Integers are averaged as a sum that cannot overflow."""
    packed = [compression.compress(as_tensor(tensor)) for tensor in tensors]
    xs = [_scaled(x, prescale) for x, _ in packed]
    summed = [i for i, x in enumerate(xs) if op == "avg" and is_integral(x)]
    if others := [i for i in range(len(xs)) if i not in summed]:
        for i, y in zip(others, collective([xs[i] for i in others], op, scope), strict=True):
            xs[i] = _scaled(y, postscale)
    if summed:
        size = tf.cast(scope.size(), tf.int64)
        wide = [tf.cast(xs[i], tf.int64) for i in summed]
        for i, y in zip(summed, collective(wide, "sum", scope), strict=True):
            xs[i] = tf.cast(tf.truncatediv(_scaled(y, postscale), size), xs[i].dtype)
    return [compression.decompress(x, ctx) for x, (_, ctx) in zip(xs, packed, strict=True)]


def _reduce_one(collective: Callable[..., Any], tensor: Any, *options: Any) -> Any:
    """`_reduce`, with a collective that takes one tensor."""
    return _reduce(lambda xs, *rest: [collective(xs[0], *rest)], [tensor], *options)[0]


def _reduce_slices(x: Any, op: str, scope: CallScope, factor: float) -> Any:
    if op not in ("avg", "sum"):
        raise NotImplementedError("tf.IndexedSlices take op=hvd.Average or hvd.Sum")
    values = _scaled(_collectives.concatenate(x.values, scope, "avg"), factor)
    if op == "avg":
        values /= tf.cast(scope.size(), values.dtype)
    return tf.IndexedSlices(values, _collectives.concatenate(x.indices, scope), x.dense_shape)


def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """The average, or another `op`, of every rank's tensor or `tf.IndexedSlices`."""
    how, scope = reduction_name(op, average), _scope(process_set, name)
    if isinstance(tensor, tf.IndexedSlices):
        return _reduce_slices(tensor, how, scope, prescale_factor * postscale_factor)
    factors = prescale_factor, postscale_factor
    return _reduce_one(_collectives.all_reduce, tensor, how, scope, compression, *factors)


def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    how, scope = reduction_name(op, average), _scope(process_set, name)
    dense = [x for x in tensors if not isinstance(x, tf.IndexedSlices)]
    factors = prescale_factor, postscale_factor
    results = _reduce(_collectives.grouped_all_reduce, dense, how, scope, compression, *factors)
    return [
        _reduce_slices(x, how, scope, prescale_factor * postscale_factor)
        if isinstance(x, tf.IndexedSlices)
        else results.pop(0)
        for x in tensors
    ]


def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """This rank's rows of the average or sum."""
    how, scope = scatter_op_name(op), _scope(process_set, name)
    scatter = partial(_collectives.reduce_scatter, gradient_times_size=True)
    return _reduce_one(scatter, tensor, how, scope, compression, prescale_factor, postscale_factor)


def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    options = compression, op, None, process_set, False, prescale_factor, postscale_factor
    return [reducescatter(tensor, device_dense, *options) for tensor in tensors]


def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Joins the ranks' tensors along the first axis, whose length may differ."""
    return _collectives.concatenate(tensor, _scope(process_set, name), "avg")


def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    return [allgather(tensor, name, process_set=process_set) for tensor in tensors]


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The tensor of `root_rank`, which is a rank in the whole job."""
    root = rank_within(process_set, root_rank, "root_rank")
    return _collectives.broadcast(tensor, root, _scope(process_set, name), "avg")


def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    variables = list(variables)
    broadcast_variables(variables, root_rank, process_set)
    return variables


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends rank r the next `splits[r]` rows. Given `splits`, also returns those received."""
    scope = _scope(process_set, name)
    if splits is not None:
        return _collectives.all_to_all(tensor, splits, scope)

    def equal_shares(rows: Any) -> list[int]:
        size = scope.group().size()
        if rows % size:
            raise ValueError(
                f"alltoall cannot share {rows} rows equally among {size} ranks. "
                "Pass splits, the number of rows for each rank."
            )
        return [rows // size] * size

    splits = host_tensor(equal_shares, [tf.shape(tensor)[0]], tf.int32, [None])
    return _collectives.all_to_all(tensor, splits, scope)[0]


def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """The number of ranks. Unlike `size`, it is read each time a `tf.function` runs."""
    return host_tensor(lambda: len(_by_id(process_set_id).ranks), [], tf.int32)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    return host_tensor(lambda: _by_id(process_set_id).included(), [], tf.int32)


def rank_op(name: str | None = None) -> Any:
    return host_tensor(kungfu.rank, [], tf.int32)


def local_size_op(name: str | None = None) -> Any:
    return host_tensor(kungfu.local_size, [], tf.int32)


def local_rank_op(name: str | None = None) -> Any:
    return host_tensor(kungfu.local_rank, [], tf.int32)


def _by_id(number: int) -> ProcessSet:
    if number and number not in registered:
        raise ValueError(f"there is no process set with id {number!r}")
    return registered[number] if number else global_process_set
