"""Saves and loads a model's trainable flags, its optimizer with its options, and its loss.

A State restores such a part only if it has changed in mid-run. Otherwise it is the script's to
choose, and may differ from that of a checkpoint.
"""

import json
import warnings
from contextlib import suppress
from typing import Any

import keras

from kungfu.tensorflow._internals import _keras
from kungfu.tensorflow._model_state._layers import forget_compiled_steps
from kungfu.tensorflow._models import innermost, options_of, trained_indices
from kungfu.tensorflow._updates._optimizer import attach_rule
from kungfu.tensorflow._updates._rule import rule_of

_COMPILED = ("optimizer", "loss", "loss_weights")


class _ConfigHistory:
    """The first values of a model's or an optimizer's settings, and which have changed since."""

    def __init__(self, first: dict[str, Any]) -> None:
        self.first = first
        self.changed: set[str] = set()
        self.objects: dict[str, Any] = {}  # by description, so that a rollback needs no copy


def save_options(optimizer: Any) -> dict[str, Any]:
    return _note_changes(optimizer, options_of(innermost(optimizer)))


def load_options(optimizer: Any, saved: dict[str, Any]) -> None:
    for name, value in _parts_to_restore(optimizer, save_options(optimizer), saved).items():
        setattr(innermost(optimizer), name, value)


def save_config(layer: Any) -> dict[str, Any]:
    config, arguments = _current_config(layer), _keras.compile_arguments(layer)
    configs = {name: _serialize(arguments[name]) for name in config["changed"] if name in arguments}
    return config | {"configs": configs}


def load_config(layer: Any, saved: dict[str, Any]) -> None:
    wanted = _parts_to_restore(layer, _current_config(layer), saved)
    if "trainable" in wanted:
        for thing, flag in zip(_freezable(layer), wanted["trainable"], strict=True):
            thing.trainable = flag
    if names := wanted.keys() & set(_COMPILED):
        arguments = _keras.compile_arguments(layer)
        for name in names:
            serialized = saved["configs"].get(name)
            arguments[name] = _find_or_rebuild(layer, name, wanted[name], serialized)
        keras.Model.compile(layer, **arguments)
    if wanted:
        forget_compiled_steps(layer)


def _note_changes(thing: Any, parts: dict[str, Any]) -> dict[str, Any]:
    history = vars(thing).setdefault("_kungfu_history", _ConfigHistory(parts))
    history.changed |= {name for name in parts if parts[name] != history.first.get(name)}
    return {"parts": parts, "changed": sorted(history.changed)}


def _parts_to_restore(thing: Any, present: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    changed = thing._kungfu_history.changed
    changed.update(saved["changed"])
    parts = saved["parts"].items()
    return {name: x for name, x in parts if name in changed and x != present["parts"].get(name)}


def _freezable(layer: Any) -> list[Any]:
    """The layers and weights, outermost first, because a layer's flag sets those within it."""
    return [*_keras.all_layers(layer), *layer.weights]


def _current_config(layer: Any) -> dict[str, Any]:
    objects = {name: x for name, x in _keras.compile_arguments(layer).items() if name in _COMPILED}
    # An object keeps its first description, so that only another `compile` counts as a change.
    seen = layer._kungfu_history.objects if "_kungfu_history" in vars(layer) else {}
    texts = {id(x): text for text, x in seen.items()}
    parts = {n: texts.get(id(x)) or json.dumps(_describe(x, layer)) for n, x in objects.items()}
    trainable = [bool(x.trainable) for x in _freezable(layer)]
    config = _note_changes(layer, parts | {"trainable": trainable})
    history = layer._kungfu_history
    # Enough for the last two commits and the present.
    recent = list(history.objects.items())[-3 * len(_COMPILED) :]
    latest = {parts[name]: x for name, x in objects.items()}
    history.objects = {text: x for text, x in recent if text not in latest} | latest
    return config


def _describe(x: Any, layer: Any) -> Any:
    """Describes any object alike in every process. Unlike `get_config`, it reads no array."""
    if isinstance(x, int | float | str | None):
        return x
    if isinstance(x, dict):
        return {str(key): _describe(value, layer) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return [_describe(part, layer) for part in x]
    if isinstance(x, keras.Optimizer):
        inner, indices = innermost(x), trained_indices(x, layer)
        kinds = type(x).__name__, type(inner).__name__
        return [*kinds, options_of(inner), _describe(_keras.rate_schedule(inner), layer), indices]
    options = options_of(x) | _keras.loss_options(x) if hasattr(x, "__dict__") else {}
    return [getattr(x, "__name__", type(x).__name__), _describe(options, layer)]


def _serialize(x: Any) -> str | None:
    with suppress(NotImplementedError, TypeError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras warns of lambdas, which `_find_or_rebuild` refuses.
        return json.dumps(keras.saving.serialize_keras_object(x))
    return None


def _find_or_rebuild(layer: Any, name: str, description: str, config: str | None) -> Any:
    """The object that this rank has had before, or a new one like the saved."""
    if description in (known := layer._kungfu_history.objects):
        return known[description]
    failure = ValueError(
        f"the model was compiled again in mid-run, and Keras cannot rebuild its new {name}. Give "
        "that a complete get_config(), and @keras.saving.register_keras_serializable()."
    )
    try:
        thing = keras.saving.deserialize_keras_object(json.loads(config or ""))
    except (TypeError, ValueError) as error:
        raise failure from error
    if not isinstance(thing, keras.Optimizer):
        if json.dumps(_describe(thing, layer)) != description:
            raise failure
    elif rule := rule_of(layer.optimizer):
        attach_rule(thing, rule)
    known[description] = thing
    return thing
