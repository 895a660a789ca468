"""KungFu's ops that a rank runs by itself: counters, averages, schedules and measurements."""

import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np
import tensorflow as tf

from kungfu import monitors
from kungfu.monitors._gradients import noise_terms
from kungfu.policies import ScheduledSize
from kungfu.tensorflow._host_calls._collectives import as_tensor
from kungfu.tensorflow._host_calls._graph import host_tensor
from kungfu.utils import EMA

__all__ = [
    "counter",
    "defuse",
    "egress_rates",
    "exponential_moving_average",
    "fuse",
    "get_peer_latencies",
    "global_noise_scale",
    "round_robin",
    "step_based_schedule",
]


def _stateful_op(
    what: str, function: Callable[..., Any], inputs: Sequence[Any], dtype: Any, shape: Any = ()
) -> Any:
    """An op whose state lives in its node of the graph."""
    if tf.executing_eagerly():
        raise ValueError(
            f"{what} keeps its state in a graph, so in eager code it would start again at each "
            "call. Call it inside a tf.function."
        )
    return host_tensor(function, inputs, dtype, shape)


def counter(init: int = 0, incr: int = 1) -> Any:
    """`init`, and `incr` more each time the graph runs."""
    values = count(init, incr)
    return _stateful_op("counter", lambda: next(values), [], tf.int32)


def exponential_moving_average(x: Any, alpha: float = 0.9) -> Any:
    """The first `x`, then `alpha * average + (1 - alpha) * x`."""
    x, average = as_tensor(x), EMA(alpha)

    def update(value: Any) -> Any:
        return np.array(average.update(value.astype("float64")))

    return _stateful_op("exponential_moving_average", update, [x], x.dtype, x.shape)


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

    return _stateful_op("round_robin", advance, [mask], tf.int32)


def fuse(ts: Sequence[Any]) -> Any:
    """The tensors, flattened and joined."""
    return tf.concat([tf.reshape(as_tensor(t), [-1]) for t in ts], 0)


def defuse(y: Any, shapes: Sequence[Any]) -> list[Any]:
    """Undoes `fuse`."""
    parts = tf.split(y, [tf.TensorShape(shape).num_elements() for shape in shapes])
    return [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]


def get_peer_latencies() -> Any:
    """The round trip to each rank, in nanoseconds."""
    return host_tensor(lambda: monitors.peer_latencies() * 1e9, [], tf.float32, [None])


def egress_rates() -> Any:
    """The bytes per second sent to each rank since the last call."""
    return host_tensor(monitors.egress_rates, [], tf.float32, [None])


def global_noise_scale(
    batch_small: Any, batch_big: Any, tensor: Any, avg_tensor: Any, alpha: float = 0.6
) -> Any:
    """The noise scale, from this rank's gradient and the mean. NaN if the batches are equal."""
    signal, noise = EMA(alpha), EMA(alpha)

    def estimate(*values: Any) -> Any:
        small, big, *norms = map(float, values)
        if small == big or not math.isfinite(sum(norms)):
            return math.nan
        new_signal, new_noise = noise_terms(small, big, *norms)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.divide(noise.update(new_noise), signal.update(new_signal))

    norms = [tf.reduce_sum(tf.cast(as_tensor(x), tf.float64) ** 2) for x in (tensor, avg_tensor)]
    return _stateful_op(
        "global_noise_scale", estimate, [batch_small, batch_big, *norms], tf.float32
    )


def step_based_schedule(config: str, step: Any = None) -> Any:
    """The size that "size:steps,size:steps" gives `step`, or 1 past its end.

    Without `step`, it counts the times that the graph has run.
    """
    schedule, runs = ScheduledSize(config), count()

    def size_at(step: Any) -> int:
        return schedule.size_at(int(step)) or 1

    if step is None:
        return _stateful_op("step_based_schedule", lambda: size_at(next(runs)), [], tf.int32)
    return host_tensor(size_at, [step], tf.int32)
