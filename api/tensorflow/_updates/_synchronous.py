"""The rule of synchronous SGD, with Keras's gradient accumulation."""

from dataclasses import replace
from typing import Any

from keras import ops

from kungfu.tensorflow._host_calls._any_backend import host_scalar, wait_for_jax
from kungfu.tensorflow._internals import _keras
from kungfu.tensorflow._tensors import as_dense, assign
from kungfu.tensorflow._updates._gradients import GradientReduction
from kungfu.tensorflow._updates._rule import Apply, UpdateRule


class SynchronousRule(UpdateRule):
    """Applies the ranks' combined gradient, times `factor`."""

    def __init__(self, reduction: GradientReduction, factor: int = 1) -> None:
        super().__init__(reduction.group)
        self._reduce, self._factor, self.op = reduction, factor, reduction.op

    @property
    def is_synchronous(self) -> bool:
        return True

    def average_accumulated(self, optimizer: Any) -> None:
        wait_for_jax()
        passes = optimizer.gradient_accumulation_steps
        if passes and _keras.pass_counter(optimizer).numpy() % passes and (group := self.group()):
            sums = _keras.accumulated_gradients(optimizer)
            calls = self.checks.calls_in(group)
            assign(sums, calls.grouped_all_reduce([x.numpy() for x in sums], op="avg"))
        self.checks.has_unsent_passes = False

    def _allows_ddp(self, ranks: int) -> bool:
        return self.group().size() == ranks

    def _step(self, optimizer: Any, grads: list[Any], variables: list[Any], apply: Apply) -> None:
        if self._factor != 1:
            grads = _times(grads, self._factor)
        passes = optimizer.gradient_accumulation_steps
        if not passes or any(getattr(v, "overwrite_with_gradient", False) for v in variables):
            apply(self._reduce(grads, variables, self.checks, optimizer))
            return
        if self.op == "sum":
            # Accumulated as a mean, which does not depend on how many ranks hold it later.
            grads = _times(grads, host_scalar(self._size, [], "int32"))
        # Only the last pass communicates. It takes over Keras's local sums, and leaves them zero.
        is_last = ops.equal(ops.mod(_keras.pass_counter(optimizer) + 1, passes), 0)
        taken = {}
        for variable in variables:
            so_far = _keras.accumulated_gradient(optimizer, variable)
            so_far._kungfu_sum_of = self.checks
            taken[id(variable)] = ops.where(is_last, so_far.value, 0)
            so_far.assign(ops.where(is_last, 0, so_far.value))
        totals = [
            None if grad is None else as_dense(grad) + taken[id(variable)]
            for grad, variable in zip(grads, variables, strict=True)
        ]
        mean = replace(self._reduce, op="avg")
        apply(mean(totals, variables, self.checks, optimizer, is_last, lambda v: taken[id(v)]))

    def _size(self) -> int:
        return group.size() if (group := self.group()) else 1


def _times(grads: list[Any], factor: Any) -> list[Any]:
    return [None if g is None else as_dense(g) * ops.cast(factor, g.dtype) for g in grads]
