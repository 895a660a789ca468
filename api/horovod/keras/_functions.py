"""Horovod's calls for Keras. The collectives take and give NumPy values, on every back end."""

from typing import Any

import keras
import numpy as np

import kungfu
from kungfu.horovod._process_sets import ProcessSet, global_process_set
from kungfu.horovod._reduce_ops import Average
from kungfu.horovod.keras._compression import Compression
from kungfu.horovod.keras._shared import distributed_optimizer, gradient_reduction, reduction_name
from kungfu.tensorflow._host_calls._any_backend import wait_for_jax
from kungfu.tensorflow._tensors import to_numpy


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Makes `optimizer` apply the ranks' average gradient, and returns it.

    `name` and the `device` and `groups` options have no effect.
    """
    reduction = gradient_reduction(
        op, process_set, compression, gradient_predivide_factor, sparse_as_dense
    )
    return distributed_optimizer(
        optimizer, reduction, backward_passes_per_step, average_aggregated_gradients
    )


def load_model(
    filepath: Any,
    custom_optimizers: Any = None,
    custom_objects: Any = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Loads a model, and makes its optimizer a `DistributedOptimizer`."""
    known = {kind.__name__: kind for kind in custom_optimizers or ()} | dict(custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=known)
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression)
    return model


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
    how, context = reduction_name(op, average), None
    if compression is not Compression.none:
        value, context = compression.compress(keras.ops.convert_to_tensor(value))
    result = _reduce(kungfu.all_reduce, value, how, name, prescale_factor, postscale_factor)
    if compression is not Compression.none:
        result = _as_array(compression.decompress(keras.ops.convert_to_tensor(result), context))
    return result[()]


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    return _reduce(kungfu.reduce_scatter, value, reduction_name(op), name, 1, 1)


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
