"""Horovod's wrappers for a custom training loop.

`name` and the `device` and `groups` options have no effect: a step's gradients travel together.
"""

from collections.abc import Callable
from typing import Any, Self

import keras
import tensorflow as tf

from kungfu import Group
from kungfu._core import ObjectIdentity, calls_for, join_world
from kungfu.horovod._process_sets import ProcessSet, global_process_set
from kungfu.horovod._reduce_ops import Average, check_groups
from kungfu.horovod.keras import _optimizer
from kungfu.horovod.keras._compression import Compression
from kungfu.tensorflow._checks import StepChecks
from kungfu.tensorflow._host_calls._collectives import CallScope, all_reduce, is_integral
from kungfu.tensorflow._internals._keras import BatchNormalizationBase
from kungfu.tensorflow._local_variables import LocalVariables, unwrapped
from kungfu.tensorflow._updates._weighting import weighed_gradients, zero_if_share_is_empty

_SOURCES = "list of a tape's sources"
_TENSOR_CHECKS = StepChecks(_SOURCES)


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Makes a Keras optimizer apply the ranks' average gradient, and returns it."""
    return _optimizer.DistributedOptimizer(
        optimizer,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        num_groups=num_groups,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )


class DistributedGradientTape:
    """A tape whose `gradient` is the average over the ranks."""

    def __init__(
        self,
        gradtape: Any,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = Compression.none,
        sparse_as_dense: bool = False,
        op: int = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        if not isinstance(gradtape, tf.GradientTape):
            raise TypeError(f"expected a tf.GradientTape, not {gradtape!r}")
        check_groups(groups, num_groups)
        self._reduce = _optimizer.gradient_reduction(
            op, process_set, compression, gradient_predivide_factor, sparse_as_dense
        )
        self._tape, self._local = gradtape, LocalVariables()
        self.process_set, self.scale_local_gradients = process_set, scale_local_gradients

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._tape)  # As in Horovod, it is an instance of the tape's class.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tape, name)

    def __enter__(self) -> Self:
        self._tape.__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        self._tape.__exit__(*details)

    def register_local_source(self, source: Any) -> None:
        """Keeps the gradient for `source` on this rank."""
        self._local.add(source)

    def get_local_and_global_gradients(
        self, target: Any, sources: Any, *args: Any, **options: Any
    ) -> tuple[list[Any], list[Any]]:
        """The pairs of source and gradient: those that are local, and the others."""
        pairs = list(zip(sources, self.gradient(target, sources, *args, **options), strict=True))
        local = [pair for pair in pairs if pair[0] in self._local]
        return local, [pair for pair in pairs if pair[0] not in self._local]

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        **options: Any,
    ) -> Any:
        if isinstance(use_generic_names, str | tf.UnconnectedGradients):  # A plain tape's order.
            options["unconnected_gradients"] = use_generic_names
        flat = tf.nest.flatten(sources)
        grads = weighed_gradients(self._tape.gradient(target, flat, output_gradients, **options))
        flat = [unwrapped(source) for source in flat]
        local = [i for i, x in enumerate(flat) if x in self._local]
        shared = [i for i, x in enumerate(flat) if i not in local and not is_integral(x)]
        trained = [flat[i] for i in shared]
        checks = _checks_of(trained, self._reduce.group)
        reduced = self._reduce([grads[i] for i in shared], trained, checks)
        for index, grad in zip(shared, reduced, strict=True):
            grads[index] = grad
        for index in local if self.scale_local_gradients else ():
            if (grad := grads[index]) is not None:
                size = tf.cast(CallScope(self._reduce.group).size(), grad.dtype)
                grads[index] = tf.scalar_mul(1 / size, grad)
        return tf.nest.pack_sequence_as(sources, grads)


def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> DistributedGradientTape:
    """`DistributedGradientTape`, but the gradients for `local_layers` stay on each rank."""
    options = compression, sparse_as_dense, op, gradient_predivide_factor, num_groups, groups
    tape = DistributedGradientTape(
        gradtape, device_dense, device_sparse, *options, process_set, scale_local_gradients
    )
    for variable in _optimizer.weights_of_local_layers(local_layers):
        tape.register_local_source(variable)
    return tape


def _checks_of(sources: list[Any], group: Callable[[], Group]) -> StepChecks:
    """The checks of these sources, which their first variable keeps: a tape lasts one step."""
    if not (variables := [x for x in sources if isinstance(x, tf.Variable)]):
        return _TENSOR_CHECKS
    if not hasattr(variables[0], "_kungfu_checks"):
        # One gradient alone does not show that the variables are being trained.
        variables[0]._kungfu_checks = StepChecks(_SOURCES, first_check=2)
    checks: StepChecks = variables[0]._kungfu_checks
    checks.tape = group, variables
    return checks


@keras.saving.register_keras_serializable("kungfu")
class SyncBatchNormalization(BatchNormalizationBase):
    """Normalises by the statistics of all ranks' batches, whose sizes may differ."""

    def __init__(self, *args: Any, fused: bool = False, **options: Any) -> None:
        if fused in (True, None):
            raise ValueError("SyncBatchNormalization cannot be fused. Pass fused=False.")
        super().__init__(*args, **options)
        self.supports_jit = False
        self._kungfu_identity = ObjectIdentity("SyncBatchNormalization layer")

    def _calls(self) -> Group:
        world = join_world()
        return calls_for(world, self._kungfu_identity.name(world))

    def moments(self, inputs: Any, mask: Any, axes: Any) -> tuple[Any, Any]:
        weights = zero_if_share_is_empty(tf.ones_like(inputs))
        if mask is not None:
            weights *= tf.cast(mask, inputs.dtype)[..., None]

        def total(*xs: Any) -> Any:
            sums = [tf.reduce_sum(x, axes, keepdims=True) for x in xs]
            return tf.unstack(all_reduce(tf.stack(sums), "sum", CallScope(self._calls)), len(xs))

        sums, count = total(inputs * weights, weights)
        mean = tf.math.divide_no_nan(sums, count)
        # A second pass, because the mean of squares loses the variance of data far from zero.
        (squares,) = total(tf.square(inputs - mean) * weights)
        return tf.reshape(mean, [-1]), tf.reshape(tf.math.divide_no_nan(squares, count), [-1])
