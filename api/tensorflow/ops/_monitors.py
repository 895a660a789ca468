"""Measurements of the gradients and of the links, as tensors."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from kungfu import monitors
from kungfu.monitors._gradients import noise_terms
from kungfu.tensorflow._host_calls._collectives import as_tensor
from kungfu.tensorflow._host_calls._graph import host_tensor, plain_python
from kungfu.tensorflow.ops._local import stateful_op
from kungfu.utils import EMA


@plain_python
def get_peer_latencies() -> Any:
    """The round trip to each rank, in nanoseconds."""
    return host_tensor(lambda: monitors.peer_latencies() * 1e9, [], tf.float32, [None])


@plain_python
def egress_rates() -> Any:
    """The bytes per second sent to each rank since the last call."""
    return host_tensor(monitors.egress_rates, [], tf.float32, [None])


@plain_python
def global_minimum_spanning_tree(self_weights: Any) -> Any:
    """The tree's edges, as (parent, child). Every rank passes its cost of reaching each rank."""

    def edges(costs: Any) -> Any:
        parents = monitors.minimum_spanning_tree(costs)
        return np.column_stack([parents, range(len(parents))])[1:]

    return host_tensor(edges, [self_weights], tf.int32, [None, 2])


@plain_python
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
    return stateful_op("global_noise_scale", estimate, [batch_small, batch_big, *norms], tf.float32)
