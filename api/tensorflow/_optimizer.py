"""Makes a Keras optimizer step by a rule, in place.

Every way of training ends in `apply`, so the optimizer gets a subclass that overrides it. A
`LossScaleOptimizer` skips its inner optimizer on a rank whose gradients overflowed, so there the
rule runs around the outer one.
"""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any

import keras
from keras import ops
from keras.optimizers import LossScaleOptimizer

from kungfu.tensorflow._gradients import GradientReduction
from kungfu.tensorflow._host import as_dense, plain_python
from kungfu.tensorflow._kinds import register_kinds

# Every training script comes through here, so that even a plain State knows Keras's objects.
register_kinds()

Apply = Callable[[list[Any]], None]

_UNDER_DDP = (
    "Keras has put this model in a DistributedDataParallel, because torch.distributed is "
    "initialised. That averages all ranks' gradients, and this optimizer needs each rank's own. "
    "Leave out init_process_group(), or use SynchronousSGDOptimizer."
)


class Rule(ABC):
    algorithm: Any = None
    _is_running = False

    def run(self, optimizer: Any, grads: list[Any], variables: list[Any], apply: Apply) -> None:
        """A LossScaleOptimizer shares its rule with the optimizer inside it, which skips it."""
        if self._is_running:
            apply(grads)
            return
        if (ranks := _ranks_under_ddp()) > 1 and not self._takes_mean_of(ranks):
            raise ValueError(_UNDER_DDP)
        self._is_running = True
        try:
            self._step(optimizer, grads, variables, apply)
        finally:
            self._is_running = False

    def synchronize(self, variables: list[Any]) -> None:  # noqa: B027
        """Gives all ranks the same weights, if the rule lets them differ."""

    def _takes_mean_of(self, ranks: int) -> bool:
        """Whether it steps the same if so many ranks have averaged their gradients already."""
        return False

    @abstractmethod
    def _step(self, optimizer: Any, grads: list[Any], variables: list[Any], apply: Apply) -> None:
        """Calls `apply` once, which runs the plain optimizer on the gradients it is given."""


class Synchronous(Rule):
    """Applies the ranks' combined gradient, times `factor`."""

    def __init__(self, reduction: GradientReduction, factor: int = 1) -> None:
        self._reduce, self._factor = reduction, factor

    def _takes_mean_of(self, ranks: int) -> bool:
        return self._reduce.group().size() == ranks

    def _step(self, optimizer: Any, grads: list[Any], variables: list[Any], apply: Apply) -> None:
        if self._factor != 1:
            grads = [None if grad is None else as_dense(grad) * self._factor for grad in grads]
        passes = optimizer.gradient_accumulation_steps
        if not passes or any(getattr(v, "overwrite_with_gradient", False) for v in variables):
            apply(self._reduce(grads, variables))
            return
        # Only the last pass communicates. It takes over Keras's local sums, and leaves them zero.
        is_last = ops.equal(ops.mod(optimizer._iterations + 1, passes), 0)
        taken = {}
        for variable in variables:
            so_far = optimizer._accumulated_gradients[optimizer._get_variable_index(variable)]
            taken[id(variable)] = ops.where(is_last, so_far.value, 0)
            so_far.assign(ops.where(is_last, 0, so_far.value))
        totals = [
            None if grad is None else as_dense(grad) + taken[id(variable)]
            for grad, variable in zip(grads, variables, strict=True)
        ]
        apply(self._reduce(totals, variables, is_last, lambda variable: taken[id(variable)]))


def distribute(optimizer: Any, rule: Rule) -> Any:
    check_plain(optimizer)
    _attach(optimizer, rule)
    return optimizer


def _attach(optimizer: Any, rule: Rule) -> None:
    object.__setattr__(optimizer, "_kungfu_rule", rule)
    object.__setattr__(optimizer, "__class__", _subclass(optimizer.__class__))


def check_plain(optimizer: Any) -> None:
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(
            f"expected a Keras 3 optimizer, such as keras.optimizers.SGD(), not {optimizer!r}. "
            "Those of tf.compat.v1.train and tf_keras are not supported."
        )
    if rule_of(optimizer) or rule_of(innermost(optimizer)):
        raise ValueError("this optimizer is distributed already. Wrap it only once.")


def rule_of(optimizer: Any) -> Rule | None:
    return getattr(optimizer, "_kungfu_rule", None)


def innermost(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


class _Variables(list[Any]):
    """Older scripts call `optimizer.variables()`."""

    def __call__(self) -> list[Any]:
        return list(self)


@cache
def _subclass(base: Any) -> Any:
    class Distributed(base):  # type: ignore[misc]
        built: bool

        @property  # type: ignore[misc]
        def __class__(self) -> Any:
            # A saved model names this class, and so loads where KungFu is not installed.
            return base

        @property
        def algorithm(self) -> Any:
            return self._kungfu_rule.algorithm

        @property
        def monitor(self) -> Any:
            return next(iter(getattr(self.algorithm, "monitors", ())), None)

        def synchronize_weights(self, model: Any = None) -> None:
            """Gives all ranks the mean of the trained weights, and of `model`'s other floats."""
            trained = list(self._trainable_variables)
            if trained:
                self._kungfu_rule.synchronize(trained)
            if model is not None:
                known = set(map(id, trained))
                others = [v for v in model.weights if id(v) not in known and "float" in v.dtype]
                means = GradientReduction()([ops.convert_to_tensor(v) for v in others], others)
                for variable, mean in zip(others, means, strict=True):
                    variable.assign(mean)

        @property
        def variables(self) -> list[Any]:
            return _Variables(super().variables)

        @plain_python
        def apply(self, grads: Any, trainable_variables: Any = None) -> None:
            grads, plain = list(grads), super().apply
            variables = list(trainable_variables or self._trainable_variables)
            if not grads or len(grads) != len(variables):
                plain(grads, trainable_variables)
                return
            if not self.built:
                self.build(variables)
                self.built = True
            self._kungfu_rule.run(self, grads, variables, lambda grads: plain(grads, variables))

        def stateless_apply(self, optimizer_variables: Any, grads: Any, weights: Any) -> Any:
            plain = super().stateless_apply
            if not isinstance(self, LossScaleOptimizer) or not self.built:
                return plain(optimizer_variables, grads, weights)
            own, variables = self.variables, self._trainable_variables

            def apply(grads: list[Any]) -> None:
                new_weights, new_own = plain(_values(own), grads, _values(variables))
                for variable, value in zip(
                    [*variables, *own], [*new_weights, *new_own], strict=True
                ):
                    variable.assign(value)

            mapping = zip([*variables, *own], [*weights, *optimizer_variables], strict=True)
            with keras.StatelessScope(list(mapping)):
                self._kungfu_rule.run(self, list(grads), variables, apply)
                return _values(variables), _values(own)

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            # `model.compile` adds a LossScaleOptimizer by itself, and this is the only sign of it.
            if name == "loss_scale_factor" and (outer := _adopter_of(self)) is not None:
                _attach(outer, self._kungfu_rule)

    Distributed.__name__ = Distributed.__qualname__ = base.__name__
    return Distributed


def _values(variables: list[Any]) -> list[Any]:
    return [variable.value for variable in variables]


def _ranks_under_ddp() -> int:
    """An optimizer is not told its model, so only the stack shows what Keras has done to that."""
    dist = sys.modules.get("torch.distributed") if keras.backend.backend() == "torch" else None
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return 1
    frame = inspect.currentframe()
    while frame is not None:
        model = frame.f_locals.get("self")
        if isinstance(model, keras.Model) and getattr(model, "ddp_model", None) is not None:
            return int(model.ddp_model.process_group.size())
        frame = frame.f_back
    return 1


def _adopter_of(optimizer: Any) -> Any:
    """The LossScaleOptimizer that is being made around `optimizer`, if any."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is LossScaleOptimizer.__init__.__code__:
            outer = frame.f_locals["self"]
            return outer if innermost(outer) is optimizer else None
        frame = frame.f_back
    return None
