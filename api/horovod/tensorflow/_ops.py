"""Horovod's collectives on TensorFlow tensors. Their gradients keep Horovod's scaling.

The `device` options and `ignore_name_scope` have no effect.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

import kungfu
from kungfu.horovod._process_sets import ProcessSet, global_process_set, rank_within, registered
from kungfu.horovod._reduce_ops import Average
from kungfu.horovod.keras._compression import Compression
from kungfu.horovod.keras._shared import finder, reduction_name
from kungfu.tensorflow._host_calls import _collectives
from kungfu.tensorflow._host_calls._collectives import Among, as_tensor, is_whole
from kungfu.tensorflow._host_calls._graph import call_for_one, plain_python


def _among(process_set: ProcessSet, name: str | None) -> Among:
    return Among(finder(process_set), name)


def _scaled(x: Any, factor: float) -> Any:
    """Integers are cut towards zero."""
    if factor == 1:
        return x
    return tf.cast(tf.cast(x, tf.float64) * factor, x.dtype) if is_whole(x) else x * factor


def _reduce(
    collective: Callable[[list[Any], str], list[Any]],
    tensors: Sequence[Any],
    op: str,
    among: Among,
    compression: Any,
    prescale: float,
    postscale: float,
) -> list[Any]:
    """An average of integers is sent as a sum, in a type that it cannot overflow."""
    packed = [compression.compress(as_tensor(tensor)) for tensor in tensors]
    xs = [_scaled(x, prescale) for x, _ in packed]
    summed = [i for i, x in enumerate(xs) if op == "avg" and is_whole(x)]
    others = [i for i in range(len(xs)) if i not in summed]
    results = {}
    if others:
        for i, y in zip(others, collective([xs[i] for i in others], op), strict=True):
            results[i] = _scaled(y, postscale)
    if summed:
        size = tf.cast(among.size(), tf.int64)
        wide = [tf.cast(xs[i], tf.int64) for i in summed]
        for i, y in zip(summed, collective(wide, "sum"), strict=True):
            results[i] = tf.cast(tf.truncatediv(_scaled(y, postscale), size), xs[i].dtype)
    return [compression.decompress(results[i], ctx) for i, (_, ctx) in enumerate(packed)]


def _reduce_slices(x: Any, op: str, among: Among, factor: float) -> Any:
    if op not in ("avg", "sum"):
        raise ValueError("tf.IndexedSlices take op=hvd.Average or hvd.Sum")
    values = _scaled(_collectives.concatenate(x.values, among, "avg"), factor)
    if op == "avg":
        values /= tf.cast(among.size(), values.dtype)
    return tf.IndexedSlices(values, _collectives.concatenate(x.indices, among), x.dense_shape)


@plain_python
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
    how, among = reduction_name(op, average), _among(process_set, name)
    if isinstance(tensor, tf.IndexedSlices):
        return _reduce_slices(tensor, how, among, prescale_factor * postscale_factor)

    def collective(xs: list[Any], op: str) -> list[Any]:
        return [_collectives.all_reduce(xs[0], op, among)]

    factors = prescale_factor, postscale_factor
    return _reduce(collective, [tensor], how, among, compression, *factors)[0]


@plain_python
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
    how, among = reduction_name(op, average), _among(process_set, name)

    def collective(xs: list[Any], op: str) -> list[Any]:
        return _collectives.grouped_all_reduce(xs, op, among)

    dense = [x for x in tensors if not isinstance(x, tf.IndexedSlices)]
    results = iter(
        _reduce(collective, dense, how, among, compression, prescale_factor, postscale_factor)
    )
    return [
        _reduce_slices(x, how, among, prescale_factor * postscale_factor)
        if isinstance(x, tf.IndexedSlices)
        else next(results)
        for x in tensors
    ]


@plain_python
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
    how, among = reduction_name(op), _among(process_set, name)
    if how not in ("avg", "sum"):
        raise ValueError("reducescatter takes op=hvd.Average or hvd.Sum")

    def collective(xs: list[Any], op: str) -> list[Any]:
        return [_collectives.reduce_scatter(xs[0], op, among, gradient_times_size=True)]

    factors = prescale_factor, postscale_factor
    return _reduce(collective, [tensor], how, among, compression, *factors)[0]


@plain_python
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Joins the ranks' tensors along the first axis, whose length may differ."""
    return _collectives.concatenate(tensor, _among(process_set, name), "avg")


@plain_python
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    return [allgather(tensor, name, process_set=process_set) for tensor in tensors]


@plain_python
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The tensor of `root_rank`, which is a rank in the whole job."""
    root = rank_within(process_set, root_rank, "root_rank")
    return _collectives.broadcast(tensor, root, _among(process_set, name), "avg")


@plain_python
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends rank r the next `splits[r]` rows. Given `splits`, also returns those received."""
    among = _among(process_set, name)
    if splits is not None:
        return _collectives.all_to_all(tensor, splits, among)

    def equal_shares(rows: Any) -> list[int]:
        size = among.group().size()
        if rows % size:
            raise ValueError(
                f"alltoall cannot share {rows} rows equally among {size} ranks. "
                "Pass splits, the number of rows for each rank."
            )
        return [rows // size] * size

    splits = call_for_one(equal_shares, [tf.shape(tensor)[0]], tf.int32, [None])
    return _collectives.all_to_all(tensor, splits, among)[0]


@plain_python
def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """Unlike `size`, it is read again each time a `tf.function` runs."""
    return call_for_one(lambda: len(_by_id(process_set_id).ranks), [], tf.int32)


@plain_python
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    return call_for_one(lambda: _by_id(process_set_id).included(), [], tf.int32)


@plain_python
def rank_op(name: str | None = None) -> Any:
    return call_for_one(kungfu.rank, [], tf.int32)


@plain_python
def local_size_op(name: str | None = None) -> Any:
    return call_for_one(kungfu.local_size, [], tf.int32)


@plain_python
def local_rank_op(name: str | None = None) -> Any:
    return call_for_one(kungfu.local_rank, [], tf.int32)


def _by_id(number: int) -> ProcessSet:
    if number and number not in registered:
        raise ValueError(f"there is no process set with id {number!r}")
    return registered[number] if number else global_process_set
