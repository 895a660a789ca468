"""Notes which tensors a script has clipped, since the mean of clipped gradients is not the clipped
mean. A tensor does not say where it came from, so the back end's functions are wrapped.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, wraps
from typing import Any
from weakref import WeakValueDictionary

import keras

_clipped: WeakValueDictionary[int, Any] = WeakValueDictionary()


def any_clipped(tensors: Iterable[Any]) -> bool:
    return bool(_clipped) and any(id(x) in _clipped for x in tensors)


@cache
def watch_clipping() -> None:
    keras.ops.clip = _noting_results(keras.ops.clip)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        for name in ("clip_by_global_norm", "clip_by_norm", "clip_by_value"):
            setattr(tf, name, _noting_results(getattr(tf, name)))
    elif keras.backend.backend() == "torch":
        from torch.nn import utils

        for name in ("clip_grad_norm_", "clip_grad_value_"):
            setattr(utils, name, _noting_gradients(getattr(utils, name)))


def _note(tensors: Iterable[Any]) -> None:
    for x in tensors:
        with suppress(TypeError):  # None and plain numbers have no weak references.
            _clipped[id(x)] = x


def _noting_results(clip: Callable[..., Any]) -> Any:
    @wraps(clip)
    def noting(*args: Any, **options: Any) -> Any:
        result = clip(*args, **options)
        _note(result[0] if isinstance(result, tuple) else [result])
        return result

    return noting


def _noting_gradients(clip: Callable[..., Any]) -> Any:
    @wraps(clip)
    def noting(parameters: Any, *args: Any, **options: Any) -> Any:
        parameters = [parameters] if keras.ops.is_tensor(parameters) else list(parameters)
        _note(parameter.grad for parameter in parameters)
        return clip(parameters, *args, **options)

    return noting
