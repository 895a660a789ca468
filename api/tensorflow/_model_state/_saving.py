"""Saves and loads Keras's models, optimizers and variables, and TensorFlow's, for a `State`.

What is saved is part of the checkpoint format. The first release saved only the keys "variables"
and "algorithm" of an optimizer, and "weights", "seeds" and "optimizer" of a model.
"""

import sys
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kungfu.elastic._snapshots import ObjectAdapter, register_adapter
from kungfu.tensorflow._checks import early_drift
from kungfu.tensorflow._host_calls._any_backend import wait_for_jax
from kungfu.tensorflow._internals._keras import trained_variables
from kungfu.tensorflow._model_state import _config, _layers
from kungfu.tensorflow._model_state._callback_states import CallbackStates
from kungfu.tensorflow._models import optimizers_of, trained_indices
from kungfu.tensorflow._updates._rule import rule_of, rules_of


def _read(variables: Sequence[Any]) -> list[Any]:
    wait_for_jax()
    return [np.asarray(variable.numpy()) for variable in variables]


def _write(variables: Sequence[Any], values: Sequence[Any]) -> None:
    if [tuple(v.shape) for v in variables] != [x.shape for x in values]:
        raise ValueError(
            f"its {len(variables)} variables differ in number or shape from the {len(values)} saved"
        )
    for variable, value in zip(variables, values, strict=True):
        variable.assign(np.array(value))  # TensorFlow and JAX may keep the memory they are given.
    early_drift.clear()


def _save_optimizer(optimizer: Any) -> dict[str, Any]:
    if not optimizer.built:
        raise ValueError(
            "A State needs an optimizer whose variables exist. "
            "Call optimizer.build(model.trainable_variables) first."
        )
    algorithm = getattr(optimizer, "algorithm", None)
    return {
        "variables": _read(optimizer.variables),
        "algorithm": None if algorithm is None else algorithm.state_dict(),
        "options": _config.save_options(optimizer),
    }


def _load_optimizer(optimizer: Any, saved: dict[str, Any]) -> None:
    _write(optimizer.variables, saved["variables"])
    if "options" in saved:
        _config.load_options(optimizer, saved["options"])
    algorithm = getattr(optimizer, "algorithm", None)
    if algorithm is not None and (saved["algorithm"] or {}).get("kind") == type(algorithm).__name__:
        algorithm.load_state_dict(saved["algorithm"])


def _seeds(layer: Any) -> list[Any]:
    weights = set(map(id, layer.weights))
    return [variable for variable in layer.variables if id(variable) not in weights]


def _callbacks_of(layer: Any) -> CallbackStates:
    states: CallbackStates = vars(layer).setdefault("_kungfu_callbacks", CallbackStates())
    return states


def _load_optimizers(layer: Any, saved: dict[str, Any]) -> None:
    states = {"optimizer": saved["optimizer"], **saved.get("other_optimizers", {})}
    for name, optimizer in optimizers_of(layer).items():
        if state := states.get(name):
            if not optimizer.built:
                optimizer.build([layer.weights[index] for index in saved["trained"][name]])
            options = _config.save_options(optimizer)["parts"]
            _load_optimizer(optimizer, state)
            if _config.save_options(optimizer)["parts"] != options:
                _layers.forget_compiled_steps(layer)
        elif optimizer.built and name in saved.get("other_optimizers", ()):
            # It had yet to take its first step.
            new = optimizer.__class__.from_config(optimizer.get_config())
            new.build(trained_variables(optimizer))
            _write(optimizer.variables, _read(new.variables))


class _VariableAdapter(ObjectAdapter):
    @staticmethod
    def handles(x: Any) -> bool:
        plain = getattr(sys.modules.get("tensorflow"), "Variable", keras.Variable)
        return isinstance(x, (keras.Variable, plain))

    def save(self) -> Any:
        return _read([self.target])

    def load(self, state: Any) -> None:
        _write([self.target], state)


class _KerasOptimizerAdapter(ObjectAdapter):
    @staticmethod
    def handles(x: Any) -> bool:
        return isinstance(x, keras.Optimizer)

    def save(self) -> Any:
        return _save_optimizer(self.target)

    def load(self, state: Any) -> None:
        _load_optimizer(self.target, state)

    def on_commit(self) -> None:
        if rule := rule_of(self.target):
            rule.average_accumulated(self.target)


class _LayerAdapter(ObjectAdapter):
    @staticmethod
    def handles(x: Any) -> bool:
        return isinstance(x, keras.Layer)

    def save(self) -> Any:
        layer = self.target
        if not layer.built:
            raise ValueError(
                "A State needs a model whose weights exist. Start it with keras.Input, or call it "
                "on a batch first."
            )
        if (optimizer := getattr(layer, "optimizer", None)) is not None and not optimizer.built:
            optimizer.build(layer.trainable_variables)
        optimizers = optimizers_of(layer)
        states = {name: _save_optimizer(x) if x.built else None for name, x in optimizers.items()}
        return {
            "weights": _read(layer.weights),
            "seeds": _read(_seeds(layer)),
            "optimizer": states.pop("optimizer", None),
            "other_optimizers": states,
            "trained": {name: trained_indices(x, layer) for name, x in optimizers.items()},
            "setup": _config.save_config(layer),
            "extras": _layers.read_layer_states(layer),
            "callbacks": _callbacks_of(layer).save(),
        }

    def load(self, state: Any) -> None:
        layer = self.target
        _write(layer.weights, state["weights"])
        _layers.write_layer_states(layer, state.get("extras", {}))
        if "setup" in state:
            _config.load_config(layer, state["setup"])
            _callbacks_of(layer).load(state["callbacks"])
        _load_optimizers(layer, state)
        # Only in a rollback, so that ranks keep their own dropout masks. A step that fails under
        # JAX leaves no variable usable.
        if vars(layer).pop("_kungfu_rolls_back", False):
            _write(_seeds(layer), state["seeds"])
            for variable in getattr(layer, "metrics_variables", ()):
                variable.assign(np.zeros(variable.shape, variable.dtype))

    def on_commit(self) -> None:
        for rule, optimizer in rules_of(self.target):
            rule.average_accumulated(optimizer)

    def on_rollback(self) -> None:
        vars(self.target).update(_kungfu_rolls_back=True)

    def on_new_membership(self) -> None:
        _callbacks_of(self.target).on_new_membership()


def register_adapters() -> None:
    for adapter in (_VariableAdapter, _KerasOptimizerAdapter, _LayerAdapter):
        register_adapter(adapter)
