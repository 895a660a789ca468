"""Makes a Keras optimizer step by a rule, in place.

Every way of training ends in `apply`, so the optimizer gets a subclass that overrides it. A
`LossScaleOptimizer` skips its inner optimizer on a rank whose gradients overflowed, so there the
rule runs around the outer one.
"""

import sys
from functools import cache
from typing import Any

import keras
from keras.optimizers import LossScaleOptimizer

import kungfu
from kungfu.tensorflow._host_calls._any_backend import host_call, plain_python
from kungfu.tensorflow._internals import _keras
from kungfu.tensorflow._models import innermost
from kungfu.tensorflow._tensors import assign
from kungfu.tensorflow._updates._rule import UpdateRule, rule_of


def distribute(optimizer: Any, rule: UpdateRule) -> Any:
    check_plain(optimizer)
    _keras.watch_clipping()
    _keras.watch_loss_scaling(_inherit_rule)
    attach_rule(optimizer, rule)
    return optimizer


def attach_rule(optimizer: Any, rule: UpdateRule) -> None:
    object.__setattr__(optimizer, "_kungfu_rule", rule)
    object.__setattr__(optimizer, "__class__", _subclass(optimizer.__class__))


def _inherit_rule(outer: Any) -> None:
    if rule := rule_of(innermost(outer)):
        attach_rule(outer, rule)


def check_plain(optimizer: Any) -> None:
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(
            f"expected a Keras 3 optimizer, such as keras.optimizers.SGD(), not {optimizer!r}. "
            "Those of tf.compat.v1.train and tf_keras are not supported."
        )
    if rule_of(optimizer) or rule_of(innermost(optimizer)):
        raise ValueError("this optimizer is distributed already. Wrap it only once.")


class _CallableList(list[Any]):
    """A list that can be called, because older scripts call `optimizer.variables()`."""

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
            return next(iter(self.algorithm.monitors if self.algorithm else ()), None)

        # These three are Horovod's.
        process_set = property(lambda self: self._kungfu_rule.process_set)
        scale_local_gradients = property(lambda self: self._kungfu_rule.scales_local)

        def register_local_var(self, var: Any) -> None:
            """Keeps the gradient for `var` on this rank. Call it before the first step."""
            if self.algorithm is not None:
                raise ValueError("only hvd.DistributedOptimizer has local variables")
            self._kungfu_rule.local.add(var)

        def synchronize_weights(self, model: Any = None) -> None:
            """Gives all ranks the mean of the trained weights, and of `model`'s other floats."""
            if trained := _keras.trained_variables(self):
                self._kungfu_rule.synchronize(trained)
            if model is not None:
                known = set(map(id, trained))
                others = [v for v in model.weights if id(v) not in known and "float" in v.dtype]
                means = host_call(lambda *x: kungfu.grouped_all_reduce(x, op="avg"), others, others)
                assign(others, means)

        @property
        def variables(self) -> list[Any]:
            return _CallableList(super().variables)

        @plain_python
        def apply(self, grads: Any, trainable_variables: Any = None) -> None:
            grads, plain = list(grads), super().apply
            variables = list(trainable_variables or _keras.trained_variables(self))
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
            own, variables = self.variables, _keras.trained_variables(self)

            def apply(grads: list[Any]) -> None:
                new_weights, new_own = plain(_values(own), grads, _values(variables))
                assign([*variables, *own], [*new_weights, *new_own])

            mapping = zip([*variables, *own], [*weights, *optimizer_variables], strict=True)
            with keras.StatelessScope(list(mapping)):
                self._kungfu_rule.run(self, list(grads), variables, apply)
                return _values(variables), _values(own)

        def finalize_variable_values(self, var_list: Any) -> None:
            # JAX's `fit` also calls it as a resize unwinds, and training would go on from the EMA.
            if isinstance(sys.exception(), Exception | None):
                super().finalize_variable_values(var_list)

    Distributed.__name__ = Distributed.__qualname__ = base.__name__
    return Distributed


def _values(variables: list[Any]) -> list[Any]:
    return [variable.value for variable in variables]
