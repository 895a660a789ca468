"""Horovod's distributed optimizer for Keras. It needs no TensorFlow."""

from collections.abc import Iterable
from typing import Any

import keras

from kungfu.horovod._process_sets import ProcessSet, global_process_set
from kungfu.horovod._reduce_ops import Adasum, Average, check_groups
from kungfu.horovod.keras._compression import Compression
from kungfu.horovod.keras._functions import group_getter, reduction_name
from kungfu.tensorflow._models import innermost
from kungfu.tensorflow._updates._gradients import GradientReduction
from kungfu.tensorflow._updates._optimizer import check_plain, distribute
from kungfu.tensorflow._updates._rule import SynchronousRule


def gradient_reduction(
    op: int, process_set: ProcessSet, compression: Any, predivide: float, sparse_as_dense: bool
) -> GradientReduction:
    name = reduction_name(op)
    if name not in ("avg", "sum"):
        raise ValueError("gradients take op=hvd.Average or hvd.Sum")
    if predivide != 1 and (name != "avg" or not predivide > 0):
        raise ValueError("gradient_predivide_factor must be positive, and needs op=hvd.Average")
    group = group_getter(process_set)
    return GradientReduction(name, group, compression, predivide, sparse_as_dense)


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
    scale_local_gradients: bool = True,
) -> Any:
    """Makes `optimizer` apply the ranks' average gradient, and returns it.

    `name` and the `device` and `groups` options have no effect.
    """
    if op == Adasum:
        raise ValueError("a Keras optimizer takes op=hvd.Average or hvd.Sum, not hvd.Adasum")
    check_groups(groups, num_groups)
    reduction = gradient_reduction(
        op, process_set, compression, gradient_predivide_factor, sparse_as_dense
    )
    check_plain(optimizer)
    passes = backward_passes_per_step
    if not isinstance(passes, int) or passes < 1:
        raise ValueError(f"backward_passes_per_step must be a positive integer, not {passes!r}")
    inner = innermost(optimizer)
    if passes > 1 and inner.gradient_accumulation_steps != passes:
        if inner.built or inner.gradient_accumulation_steps:
            raise ValueError(
                "backward_passes_per_step needs an optimizer that is not yet built, "
                "and has no gradient_accumulation_steps of its own"
            )
        inner.gradient_accumulation_steps = passes
    # Keras takes the mean of the passes.
    factor = 1 if average_aggregated_gradients else passes
    rule = SynchronousRule(reduction, factor, scales_local=scale_local_gradients)
    vars(rule).update(process_set=process_set)
    return distribute(optimizer, rule)


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """`DistributedOptimizer`, but each rank trains `local_layers` on its own gradients."""
    local = weights_of_local_layers(local_layers)
    DistributedOptimizer(
        optimizer,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    for variable in local:
        optimizer.register_local_var(variable)
    return optimizer


def weights_of_local_layers(layers: Any) -> list[Any]:
    """The trainable weights of None, a layer or several."""
    if layers is None:
        return []
    layers = list(layers) if isinstance(layers, Iterable) else [layers]
    for layer in layers:
        if not isinstance(layer, keras.Layer):
            raise ValueError(f"local_layers must be Keras layers, not a {type(layer).__name__}")
        # Horovod would find no weights in it, and share them in silence.
        if not (layer.built or layer.weights):
            raise ValueError(f"The local layer {layer.name} has no weights yet. Build it first.")
    return [variable for layer in layers for variable in layer.trainable_weights]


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
