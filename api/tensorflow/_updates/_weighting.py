"""Weighs a rank's share of a step, so that the mean over the ranks is the mean over the samples.

A sample weight reaches only the compiled loss, and not `add_loss` or a loss of the model's own. So
the weight multiplies the whole loss or, under a `train_step` of the script's own, the gradients.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kungfu.elastic._data import has_empty_share
from kungfu.tensorflow._host_calls._any_backend import host_scalar, plain_python
from kungfu.tensorflow._tensors import scaled

# While a training step runs or is traced: its weight, as a tensor, by what that multiplies.
_weights: dict[str | None, Any] = {}


class ShareWeights:
    """Feeds a model's training steps the weights in `upcoming`, and then ones."""

    def __init__(self, model: Any) -> None:
        self.upcoming: deque[float] = deque()
        self.target: str | None = None  # "loss", "gradients" or "samples"
        train_step, compute_loss = model.train_step, model.compute_loss

        def weighed_step(*args: Any) -> Any:
            self._begin_step()
            try:
                return train_step(*args)
            finally:
                _weights.clear()

        def weighed_loss(*args: Any, **options: Any) -> Any:
            return _weighed(compute_loss(*args, **options), "loss")

        vars(model).update(train_step=weighed_step, compute_loss=weighed_loss, _kungfu_weights=self)

    @plain_python
    def _begin_step(self) -> None:
        _weights[self.target] = host_scalar(self._next_weight, [], keras.config.floatx())

    def _next_weight(self) -> float:
        return self.upcoming.popleft() if self.upcoming else 1.0


def weighed_gradients(grads: Sequence[Any]) -> list[Any]:
    return [_weighed(grad, "gradients") for grad in grads]


def zero_nans_of_empty_share(grads: Sequence[Any]) -> Sequence[Any]:
    """Zeroes the NaNs that the mean of no samples gives, and that a weight of zero leaves."""
    if not has_empty_share():
        return grads
    return [np.where(np.isfinite(x), x, x.dtype.type(0)) for x in grads]


def zero_if_share_is_empty(counts: Any) -> Any:
    """Zeros, on a rank that has no share of the step."""
    for weight in _weights.values():
        counts *= keras.ops.cast(weight > 0, counts.dtype)
    return counts


def _weighed(x: Any, what: str) -> Any:
    return scaled(x, _weights[what]) if what in _weights else x
