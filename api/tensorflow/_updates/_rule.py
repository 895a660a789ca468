"""Update rules: their base class, how to find a model's, and that of synchronous SGD."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from keras import ops

from kungfu import Group
from kungfu.tensorflow._checks import StepChecks
from kungfu.tensorflow._host_calls._any_backend import host_scalar, wait_for_jax
from kungfu.tensorflow._internals import _keras
from kungfu.tensorflow._local_variables import LocalVariables
from kungfu.tensorflow._models import innermost, optimizers_of
from kungfu.tensorflow._tensors import as_dense, assign, is_sparse, scaled
from kungfu.tensorflow._updates._gradients import GradientReduction
from kungfu.tensorflow._updates._weighting import weighed_gradients

Apply = Callable[[list[Any]], None]

_UNDER_DDP = (
    "Keras has put this model in a DistributedDataParallel, because torch.distributed is "
    "initialised. That averages all ranks' gradients, and this optimizer needs each rank's own. "
    "Leave out init_process_group(), or use SynchronousSGDOptimizer."
)
_GLOBAL_NORM = (
    "global_clipnorm would count each rank's local variables, and so clip the shared ones "
    "differently on each. Use clipnorm or clipvalue."
)


class UpdateRule(ABC):
    """What a distributed optimizer does around the plain optimizer's step."""

    algorithm: Any = None
    op = "avg"
    _is_running = False

    def __init__(self, group: Callable[[], Group]) -> None:
        self.group, self.checks = group, StepChecks("distributed optimizer")
        self.local = LocalVariables()

    @property
    @abstractmethod
    def is_synchronous(self) -> bool:
        """Whether the ranks always have the same weights."""

    def run(self, optimizer: Any, grads: list[Any], variables: list[Any], apply: Apply) -> None:
        """Takes one step. `apply` runs the plain optimizer on the gradients that it is given."""
        # A LossScaleOptimizer shares its rule with the optimizer inside it, which skips it.
        if self._is_running:
            apply(grads)
            return
        if (ranks := _keras.ranks_under_ddp()) > 1 and not self._allows_ddp(ranks):
            raise ValueError(_UNDER_DDP)
        self.checks.has_clipped_gradients = _keras.any_clipped(grads)
        self._is_running = True
        try:
            self._step(optimizer, weighed_gradients(grads), variables, apply)
        finally:
            self._is_running = False

    def synchronize(self, variables: list[Any]) -> None:  # noqa: B027
        """Gives all ranks the same weights, if the rule lets them differ."""

    def average_accumulated(self, optimizer: Any) -> None:  # noqa: B027
        """Makes any one rank's accumulated gradients stand for those of all."""

    def _allows_ddp(self, ranks: int) -> bool:
        """Whether it steps the same if so many ranks have averaged their gradients already."""
        return False

    @abstractmethod
    def _step(self, optimizer: Any, grads: list[Any], variables: list[Any], apply: Apply) -> None:
        """Calls `apply` exactly once."""


def rule_of(optimizer: Any) -> UpdateRule | None:
    return getattr(optimizer, "_kungfu_rule", None)


def rules_of(model: Any) -> list[tuple[UpdateRule, Any]]:
    """The rules of the model's distributed optimizers, each with its optimizer."""
    return [(rule, x) for x in optimizers_of(model).values() if (rule := rule_of(x))]


class SynchronousRule(UpdateRule):
    """Applies the ranks' combined gradient, times `factor`. It handles Keras's accumulation."""

    is_synchronous = True

    def __init__(
        self, reduction: GradientReduction, factor: int = 1, *, scales_local: bool = True
    ) -> None:
        """With `scales_local`, a local variable's gradient is divided by the number of ranks."""
        super().__init__(reduction.group)
        self.scales_local = scales_local
        self._reduce, self._factor, self.op = reduction, factor, reduction.op

    def average_accumulated(self, optimizer: Any) -> None:
        wait_for_jax()
        passes = optimizer.gradient_accumulation_steps
        if passes and _keras.pass_counter(optimizer).numpy() % passes and (group := self.group()):
            variables = [v for v in _keras.trained_variables(optimizer) if v not in self.local]
            sums = [_keras.accumulated_gradient(optimizer, v) for v in variables]
            calls = self.checks.calls_in(group)
            assign(sums, calls.grouped_all_reduce([x.numpy() for x in sums], op="avg"))
        self.checks.has_unsent_passes = False

    def _allows_ddp(self, ranks: int) -> bool:
        return self.group().size() == ranks and not self.local

    def _step(self, optimizer: Any, grads: list[Any], variables: list[Any], apply: Apply) -> None:
        if self._factor != 1:
            grads = _times(grads, self._factor)
        shared = [index for index, v in enumerate(variables) if v not in self.local]
        if len(shared) == len(variables):
            apply(self._combine(optimizer, grads, variables))
            return
        if innermost(optimizer).global_clipnorm:
            raise ValueError(_GLOBAL_NORM)
        own = [grads[index] for index in shared]
        if optimizer is not innermost(optimizer):
            # A local gradient's overflow turns the shared ones to NaN, so that all ranks skip.
            local = [g for i, g in enumerate(grads) if g is not None and i not in shared]
            zeros = [ops.sum((g.values if is_sparse(g) else g) * 0) for g in local]
            own = [scaled(g, 1 + sum(ops.cast(x, "float32") for x in zeros)) for g in own]
        if self.scales_local:
            share = host_scalar(lambda: 1 / self._size(), [], "float32")
            grads = [scaled(grad, share) for grad in grads]
        combined = self._combine(optimizer, own, [variables[index] for index in shared])
        results = dict(zip(shared, combined, strict=True))
        apply([results.get(index, grad) for index, grad in enumerate(grads)])

    def _combine(self, optimizer: Any, grads: list[Any], variables: list[Any]) -> list[Any]:
        passes = optimizer.gradient_accumulation_steps
        if not passes or any(getattr(v, "overwrite_with_gradient", False) for v in variables):
            return self._reduce(grads, variables, self.checks, optimizer)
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
        return mean(totals, variables, self.checks, optimizer, is_last, lambda v: taken[id(v)])

    def _size(self) -> int:
        return group.size() if (group := self.group()) else 1


def _times(grads: list[Any], factor: Any) -> list[Any]:
    return [None if g is None else as_dense(g) * ops.cast(factor, g.dtype) for g in grads]
