"""Reads and writes what a model's layers hold besides weights, by each layer's index."""

from copy import copy
from typing import Any

import keras
import numpy as np
from keras import layers

from kungfu.tensorflow._internals._keras import all_layers
from kungfu.tensorflow._tensors import to_numpy


def read_layer_states(model: Any, *, with_vocabularies: bool = False) -> dict[int, Any]:
    states: dict[int, Any] = {}
    for index, layer in enumerate(all_layers(model)):
        if isinstance(layer, layers.Discretization):
            states[index] = layer.bin_boundaries and list(map(float, layer.bin_boundaries))
        elif isinstance(layer, layers.StringLookup | layers.IntegerLookup):
            if with_vocabularies:
                states[index] = layer.get_vocabulary()
        elif layer.built and _saves_more(layer):
            layer.save_own_variables(store := {})  # type: ignore[var-annotated]
            states[index] = {key: copy(to_numpy(value)) for key, value in store.items()}
    return states


def write_layer_states(model: Any, states: dict[int, Any]) -> None:
    """Writes what `read_layer_states` gave. The weights must have been written first."""
    for index, layer in enumerate(all_layers(model)):
        if isinstance(layer, layers.Normalization) and layer.built:
            # It computes with copies of its weights.
            before = np.array([to_numpy(layer.mean), to_numpy(layer.variance)])
            layer.finalize_state()
            if not np.array_equal(before, (to_numpy(layer.mean), to_numpy(layer.variance))):
                forget_compiled_steps(model)
        elif (state := states.get(index)) is None:
            continue
        elif isinstance(layer, layers.Discretization):
            if not np.array_equal(layer.bin_boundaries, state):
                layer.bin_boundaries = state
                forget_compiled_steps(model)
        elif isinstance(layer, layers.StringLookup | layers.IntegerLookup):
            if layer.get_vocabulary() != state:
                layer.set_vocabulary(state)
                forget_compiled_steps(model)
        else:
            layer.load_own_variables(state)


def forget_compiled_steps(model: Any) -> None:
    """Has Keras trace its steps again, since they hold as constants all that is no variable."""
    if isinstance(model, keras.Model):
        model.train_function = model.test_function = model.predict_function = None


def _saves_more(layer: Any) -> bool:
    """Whether it may save more than weights. Of Keras's layers, only a torch module's does."""
    is_foreign = not type(layer).save_own_variables.__module__.startswith("keras.")
    return is_foreign or isinstance(layer, layers.TorchModuleWrapper)
