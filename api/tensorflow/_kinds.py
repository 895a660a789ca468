"""Teaches an elastic `State` to keep Keras models and optimizers, and variables of either kind."""

import sys
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kungfu.elastic._kinds import Kind, register
from kungfu.tensorflow._host import settle


def _read(variables: Sequence[Any]) -> list[Any]:
    settle()
    return [np.asarray(variable.numpy()) for variable in variables]


def _write(variables: Sequence[Any], values: Sequence[Any]) -> None:
    if [tuple(v.shape) for v in variables] != [x.shape for x in values]:
        raise ValueError(
            f"its {len(variables)} variables differ in number or shape from the {len(values)} saved"
        )
    for variable, value in zip(variables, values, strict=True):
        # TensorFlow and JAX may keep the memory that they are given.
        variable.assign(np.array(value))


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
    }


def _load_optimizer(optimizer: Any, saved: dict[str, Any]) -> None:
    _write(optimizer.variables, saved["variables"])
    algorithm = getattr(optimizer, "algorithm", None)
    if algorithm is not None and (saved["algorithm"] or {}).get("kind") == type(algorithm).__name__:
        algorithm.load_state_dict(saved["algorithm"])


def _seeds(layer: Any) -> list[Any]:
    weights = set(map(id, layer.weights))
    return [variable for variable in layer.variables if id(variable) not in weights]


def _save_layer(layer: Any) -> dict[str, Any]:
    if not layer.built:
        raise ValueError(
            "A State needs a model whose weights exist. Start it with keras.Input, or call it on "
            "a batch first."
        )
    if (optimizer := getattr(layer, "optimizer", None)) is not None and not optimizer.built:
        optimizer.build(layer.trainable_variables)
    return {
        "weights": _read(layer.weights),
        "seeds": _read(_seeds(layer)),
        "optimizer": None if optimizer is None else _save_optimizer(optimizer),
    }


def _load_layer(layer: Any, saved: dict[str, Any]) -> None:
    _write(layer.weights, saved["weights"])
    if (optimizer := getattr(layer, "optimizer", None)) is not None and saved["optimizer"]:
        _load_optimizer(optimizer, saved["optimizer"])
    # Only in a rollback, so that ranks keep their own dropout masks. A step that fails under JAX
    # leaves no variable usable.
    if vars(layer).pop("_kungfu_rolls_back", False):
        _write(_seeds(layer), saved["seeds"])
        for variable in getattr(layer, "metrics_variables", ()):
            variable.assign(np.zeros(variable.shape, variable.dtype))


def _is_variable(x: Any) -> bool:
    plain = getattr(sys.modules.get("tensorflow"), "Variable", keras.Variable)
    return isinstance(x, (keras.Variable, plain))


def register_kinds() -> None:
    register(Kind(_is_variable, lambda x: _read([x]), lambda x, saved: _write([x], saved)))
    register(Kind(lambda x: isinstance(x, keras.Optimizer), _save_optimizer, _load_optimizer))
    register(
        Kind(
            lambda x: isinstance(x, keras.Layer),
            _save_layer,
            _load_layer,
            on_rollback=lambda layer: vars(layer).update(_kungfu_rolls_back=True),
        )
    )
