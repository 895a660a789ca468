"""KungFu's ops that involve no other rank."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kungfu.tensorflow._host_calls._collectives import as_tensor
from kungfu.tensorflow._host_calls._graph import host_tensor, plain_python
from kungfu.utils import EMA


def stateful_op(
    what: str, function: Callable[..., Any], inputs: Sequence[Any], dtype: Any, shape: Any = ()
) -> Any:
    """An op whose state lives in its node of the graph."""
    if tf.executing_eagerly():
        raise ValueError(
            f"{what} keeps its state in a graph, so in eager code it would start again at each "
            "call. Call it inside a tf.function."
        )
    return host_tensor(function, inputs, dtype, shape)


@plain_python
def counter(init: int = 0, incr: int = 1) -> Any:
    """`init`, and `incr` more each time the graph runs."""
    value = init - incr

    def advance() -> int:
        nonlocal value
        value += incr
        return value

    return stateful_op("counter", advance, [], tf.int32)


@plain_python
def exponential_moving_average(x: Any, alpha: float = 0.9) -> Any:
    """The first `x`, then `alpha * average + (1 - alpha) * x`."""
    x, average = as_tensor(x), EMA(alpha)

    def update(value: Any) -> Any:
        return np.array(average.update(value.astype("float64")))

    return stateful_op("exponential_moving_average", update, [x], x.dtype, x.shape)


@plain_python
def round_robin(mask: Any) -> Any:
    """The next index at which `mask` is true, or -1 if there is none."""
    start = 0

    def advance(mask: Any) -> int:
        nonlocal start
        candidates = np.flatnonzero(mask).tolist()
        if not candidates:
            return -1
        chosen: int = next((index for index in candidates if index >= start), candidates[0])
        start = chosen + 1
        return chosen

    return stateful_op("round_robin", advance, [mask], tf.int32)


@plain_python
def fuse(ts: Sequence[Any]) -> Any:
    """The tensors, flattened and joined."""
    return tf.concat([tf.reshape(as_tensor(t), [-1]) for t in ts], 0)


@plain_python
def defuse(y: Any, shapes: Sequence[Any]) -> list[Any]:
    """Undoes `fuse`."""
    parts = tf.split(y, [tf.TensorShape(shape).num_elements() for shape in shapes])
    return [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]
