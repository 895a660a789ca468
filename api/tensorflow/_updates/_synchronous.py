"""The rule of synchronous SGD, with Keras's gradient accumulation."""

from dataclasses import replace
from typing import Any

from keras import ops

from kungfu.tensorflow._host_calls import _any_backend as _host
from kungfu.tensorflow._host_calls._any_backend import as_dense
from kungfu.tensorflow._updates._gradients import GradientReduction
from kungfu.tensorflow._updates._rule import Apply, Rule


class Synchronous(Rule):
    """Applies the ranks' combined gradient, times `factor`."""

    def __init__(self, reduction: GradientReduction, factor: int = 1) -> None:
        super().__init__(reduction.group)
        self._reduce, self._factor, self.op = reduction, factor, reduction.op

    @property
    def is_synchronous(self) -> bool:
        return True

    def average_sums(self, optimizer: Any) -> None:
        _host.settle()
        passes = optimizer.gradient_accumulation_steps
        if passes and optimizer._iterations.numpy() % passes and (group := self.group()):
            sums = optimizer._accumulated_gradients
            calls = self.replica.calls_in(group)
            means = calls.grouped_all_reduce([x.numpy() for x in sums], op="avg")
            for variable, mean in zip(sums, means, strict=True):
                variable.assign(mean)
        self.replica.has_own_sums = False

    def _takes_mean_of(self, ranks: int) -> bool:
        return self.group().size() == ranks

    def _step(self, optimizer: Any, grads: list[Any], variables: list[Any], apply: Apply) -> None:
        if self._factor != 1:
            grads = _times(grads, self._factor)
        passes = optimizer.gradient_accumulation_steps
        if not passes or any(getattr(v, "overwrite_with_gradient", False) for v in variables):
            apply(self._reduce(grads, variables, self.replica, optimizer))
            return
        if self.op == "sum":
            # Accumulated as a mean, which does not depend on how many ranks hold it later.
            grads = _times(grads, _host.call(self._size, [], [_host.Spec("int32", ())])[0])
        # Only the last pass communicates. It takes over Keras's local sums, and leaves them zero.
        is_last = ops.equal(ops.mod(optimizer._iterations + 1, passes), 0)
        taken = {}
        for variable in variables:
            so_far = optimizer._accumulated_gradients[optimizer._get_variable_index(variable)]
            so_far._kungfu_sum_of = self.replica
            taken[id(variable)] = ops.where(is_last, so_far.value, 0)
            so_far.assign(ops.where(is_last, 0, so_far.value))
        totals = [
            None if grad is None else as_dense(grad) + taken[id(variable)]
            for grad, variable in zip(grads, variables, strict=True)
        ]
        mean = replace(self._reduce, op="avg")
        apply(mean(totals, variables, self.replica, optimizer, is_last, lambda v: taken[id(v)]))

    def _size(self) -> list[int]:
        return [group.size() if (group := self.group()) else 1]


def _times(grads: list[Any], factor: Any) -> list[Any]:
    return [None if g is None else as_dense(g) * ops.cast(factor, g.dtype) for g in grads]
