"""Saves tensors that other ranks can request, with no call on their owner's side."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

import kungfu
from kungfu.tensorflow._host_calls._collectives import as_tensor
from kungfu.tensorflow._host_calls._graph import host_call, host_tensor

__all__ = ["request_variable", "request_variable_with_template", "save_variable", "save_variables"]


def save_variable(t: Any, version: Any = None, name: str | None = None) -> None:
    """Saves a tensor for other ranks to request. `name` defaults to that of the variable."""
    key = _name_of(t) if name is None else name

    def save(x: Any, *version: Any) -> None:
        kungfu.save(key, x, version=version[0].item() if version else None)

    host_call(save, [as_tensor(t), *_optional(version)])


def save_variables(variables: Iterable[Any]) -> None:
    variables = list(variables)
    for name, count in Counter(map(_name_of, variables)).items():
        if count > 1:
            raise ValueError(f"{count} variables are named {name!r}. Give each its own name.")
    for variable in variables:
        save_variable(variable)


def request_variable(
    target: Any, version: Any = None, name: str | None = None, shape: Any = None, dtype: Any = None
) -> Any:
    """What rank `target` saved."""
    if name is None or shape is None or dtype is None:
        raise TypeError("request_variable needs the name, shape and dtype of what was saved")
    spec = tf.TensorSpec(shape, dtype)

    def request(rank: Any, *version: Any) -> Any:
        x = kungfu.request(rank.item(), name, version=version[0].item() if version else None)
        return check_spec(x, spec, f"{name!r} of rank {rank}")

    return host_tensor(request, [target, *_optional(version)], dtype, shape)


def request_variable_with_template(target: Any, template: Any, version: Any = None) -> Any:
    return request_variable(target, version, _name_of(template), template.shape, template.dtype)


def check_spec(x: Any, spec: Any, what: str) -> Any:
    if x.dtype != spec.dtype.as_numpy_dtype or not spec.shape.is_compatible_with(x.shape):
        raise kungfu.MismatchError(
            f"{what} is {x.dtype}{list(x.shape)}, not {spec.dtype.name} of shape {spec.shape}."
        )
    return x


def _optional(version: Any) -> list[Any]:
    return [] if version is None else [tf.convert_to_tensor(version, dtype_hint=tf.int64)]


def _name_of(t: Any) -> str:
    # A Keras variable's name is only the last part of its path.
    name = getattr(t, "path", None) or getattr(t, "name", None)
    if name is None:
        raise ValueError("this tensor has no name. Pass name=, or a variable.")
    return str(name)
