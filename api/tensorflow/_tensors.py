"""Helpers for the tensors and variables of any back end."""

from collections.abc import Sequence
from typing import Any, cast

import keras


def dtype_of(x: Any) -> str:
    return cast(str, keras.backend.standardize_dtype(x.dtype))


def is_sparse(x: Any) -> bool:
    """Whether it is a `tf.IndexedSlices`, as the gradient of an embedding is."""
    return hasattr(x, "dense_shape") and hasattr(x, "indices")


def as_dense(x: Any) -> Any:
    if is_sparse(x):
        import tensorflow as tf

        return tf.convert_to_tensor(x)
    return keras.ops.convert_to_tensor(x, sparse=False)


def scaled(x: Any, factor: Any) -> Any:
    """`x * factor` for a gradient, which stays None or sparse if it is."""
    if is_sparse(x):
        return type(x)(scaled(x.values, factor), x.indices, x.dense_shape)
    return None if x is None else x * keras.ops.cast(factor, x.dtype)


def to_numpy(x: Any) -> Any:
    """A tensor or a variable as an array. Anything else is returned as it is."""
    is_keras = keras.ops.is_tensor(x) or isinstance(x, keras.Variable)
    return keras.ops.convert_to_numpy(x) if is_keras else x


def assign(variables: Sequence[Any], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
