"""What the layers of a model hold besides their weights, by each layer's place in the model."""

from typing import Any

import keras
import numpy as np
from keras.layers import (
    Discretization,
    IntegerLookup,
    Normalization,
    StringLookup,
    TorchModuleWrapper,
)


def read_extras(model: Any, *, with_vocabularies: bool = False) -> dict[int, Any]:
    extras: dict[int, Any] = {}
    for place, layer in enumerate(model._flatten_layers()):
        if isinstance(layer, Discretization):
            extras[place] = layer.bin_boundaries and list(map(float, layer.bin_boundaries))
        elif isinstance(layer, StringLookup | IntegerLookup):
            if with_vocabularies:
                extras[place] = layer.get_vocabulary()
        elif layer.built and _saves_more(layer):
            layer.save_own_variables(store := {})  # type: ignore[var-annotated]
            extras[place] = {key: _plain(value) for key, value in store.items()}
    return extras


def write_extras(model: Any, extras: dict[int, Any]) -> None:
    """Call it after the weights are written."""
    for place, layer in enumerate(model._flatten_layers()):
        if isinstance(layer, Normalization) and layer.built:
            # It computes with copies of its weights.
            before = _plain(layer.mean), _plain(layer.variance)
            layer.finalize_state()
            if not np.array_equal(before, (_plain(layer.mean), _plain(layer.variance))):
                forget_compiled_steps(model)
        elif (extra := extras.get(place)) is None:
            continue
        elif isinstance(layer, Discretization):
            if not np.array_equal(layer.bin_boundaries, extra):
                layer.bin_boundaries = extra
                forget_compiled_steps(model)
        elif isinstance(layer, StringLookup | IntegerLookup):
            if layer.get_vocabulary() != extra:
                layer.set_vocabulary(extra)
                forget_compiled_steps(model)
        else:
            layer.load_own_variables(extra)


def forget_compiled_steps(model: Any) -> None:
    """They hold as constants all that is no variable."""
    if isinstance(model, keras.Model):
        model.train_function = model.test_function = model.predict_function = None


def _saves_more(layer: Any) -> bool:
    """Keras's own layers save only weights, but for a torch module's buffers."""
    is_foreign = not type(layer).save_own_variables.__module__.startswith("keras.")
    return is_foreign or isinstance(layer, TorchModuleWrapper)


def _plain(x: Any) -> Any:
    is_keras = keras.ops.is_tensor(x) or isinstance(x, keras.Variable)
    return np.array(keras.ops.convert_to_numpy(x)) if is_keras else x
