"""Looks up the parts of Keras models and optimizers."""

from typing import Any

import keras

from kungfu.tensorflow._internals._keras import all_layers, trained_variables


def innermost(optimizer: Any) -> Any:
    """The optimizer inside a LossScaleOptimizer, or else the optimizer itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def optimizers_of(model: Any) -> dict[str, Any]:
    """Its optimizers by attribute: the one that it was compiled with, and any such as a GAN's."""
    return {name: x for name, x in sorted(vars(model).items()) if isinstance(x, keras.Optimizer)}


def trained_indices(optimizer: Any, model: Any) -> list[int]:
    """The indices in `model.weights` of the variables that the optimizer was built for."""
    indices = {id(variable): index for index, variable in enumerate(model.weights)}
    return [indices[id(v)] for v in trained_variables(optimizer) if id(v) in indices]


def options_of(thing: Any) -> dict[str, Any]:
    """The settings of an optimizer, a schedule or a loss that are plain numbers or text."""
    return {
        name: value
        for name, value in vars(thing).items()
        if isinstance(value, int | float | str | None)
        and not name.startswith("_")
        and name not in ("name", "built")
    }


def has_own_step(model: Any) -> bool:
    return type(model).train_step is not keras.Model.train_step


def synchronized_layers(model: Any) -> list[Any]:
    """The layers that make collective calls."""
    return [layer for layer in all_layers(model) if hasattr(layer, "_kungfu_identity")]
