"""Horovod's collectives on NumPy values, objects and variables, for every back end of Keras."""

from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np

import kungfu
from kungfu import Group
from kungfu._core import resolve_group
from kungfu.horovod._process_sets import ProcessSet, global_process_set, group_of, rank_within
from kungfu.horovod._reduce_ops import Average, op_name, scatter_op_name
from kungfu.horovod.keras._compression import Compression
from kungfu.tensorflow._host_calls._any_backend import wait_for_jax
from kungfu.tensorflow._model_state import _broadcast
from kungfu.tensorflow._tensors import to_numpy

__all__ = [
    "allgather",
    "allgather_object",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_variables",
    "reducescatter",
]


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = Compression.none,
) -> Any:
    """The average, or another `op`, of every rank's value."""
    options = reduction_name(op, average), name, prescale_factor, postscale_factor
    if compression is Compression.none:
        return _reduce(kungfu.all_reduce, value, *options)[()]
    value, context = compression.compress(keras.ops.convert_to_tensor(value))
    result = keras.ops.convert_to_tensor(_reduce(kungfu.all_reduce, value, *options))
    return _as_array(compression.decompress(result, context))[()]


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    return _reduce(kungfu.reduce_scatter, value, scatter_op_name(op), name, 1, 1)


def allgather(value: Any, name: str | None = None) -> Any:
    return kungfu.all_gather(np.atleast_1d(_as_array(value)), concat=True, name=name or None)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    return kungfu.broadcast(_as_array(value), root=root_rank, name=name or None)[()]


def _reduce(
    collective: Any, value: Any, op: str, name: str | None, prescale: float, postscale: float
) -> Any:
    x = _as_array(value)

    def scaled(y: Any, factor: float) -> Any:
        return y if factor == 1 else np.asarray(y * factor).astype(y.dtype)

    if op != "avg" or x.dtype.kind not in "iub":
        return scaled(collective(scaled(x, prescale), op=op, name=name or None), postscale)
    total = scaled(collective(scaled(x, prescale).astype("int64"), name=name or None), postscale)
    return np.asarray(np.sign(total) * (abs(total) // kungfu.size())).astype(x.dtype)


def _as_array(value: Any) -> Any:
    wait_for_jax()
    return np.asarray(to_numpy(value))


def group_getter(process_set: ProcessSet) -> Callable[[], Group]:
    """A function for the set's group. Compiled code calls it each time: a resize replaces it."""
    group_of(process_set)
    return lambda: resolve_group(group_of(process_set))


def reduction_name(op: int | None, average: bool | None = None) -> str:
    name = op_name(op, average)
    if name == "adasum":
        raise NotImplementedError("hvd.Adasum is supported only for PyTorch. Use hvd.Average.")
    return name


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> None:
    """Overwrites the variables with those of `root_rank`."""
    root = rank_within(process_set, root_rank, "root_rank")
    _broadcast.broadcast_variables(variables, root, group_getter(process_set))


def broadcast_global_variables(root_rank: int) -> None:
    """Raises, as Horovod's does on TensorFlow 2."""
    raise RuntimeError(
        "Eager execution has no global variables. Use hvd.broadcast_variables(model.variables, 0)."
    )


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    root = rank_within(process_set, root_rank, "root_rank")
    return group_getter(process_set)().broadcast_object(obj, root=root, name=name or None)


def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return group_getter(process_set)().all_gather_object(obj, name=name or None)
