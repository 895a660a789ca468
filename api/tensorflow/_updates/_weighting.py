"""Weighs a rank's share of a step, so that the mean over the ranks is the mean over the samples.

A sample weight reaches only the compiled loss, and not `add_loss` or a loss of the model's own. So
the weight multiplies the whole loss or, under a `train_step` of the script's own, the gradients.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kungfu.elastic.data import has_empty_share
from kungfu.tensorflow._host_calls import _any_backend as _host

# While a training step runs or is traced: the weight, as a tensor, and what it multiplies.
_weight: Any = None
_target: str | None = None


class StepWeights:
    """Feeds a model's training steps the weights in `coming`, and then ones."""

    def __init__(self, model: Any) -> None:
        self.coming: deque[float] = deque()
        self.target: str | None = None  # "loss", "gradients" or "samples"
        train_step, compute_loss = model.train_step, model.compute_loss

        def weighed_step(*args: Any) -> Any:
            self._begin_step()
            try:
                return train_step(*args)
            finally:
                _set(None, None)

        def weighed_loss(*args: Any, **options: Any) -> Any:
            return _weighed(compute_loss(*args, **options), "loss")

        vars(model).update(train_step=weighed_step, compute_loss=weighed_loss, _kungfu_weights=self)

    @_host.plain_python
    def _begin_step(self) -> None:
        def take() -> list[float]:
            return [self.coming.popleft() if self.coming else 1.0]

        _set(_host.call(take, [], [_host.Spec(keras.config.floatx(), ())])[0], self.target)


def weighed_gradients(grads: Sequence[Any]) -> list[Any]:
    return [_weighed(grad, "gradients") for grad in grads]


def without_nans_of_no_rows(grads: Sequence[Any]) -> Sequence[Any]:
    """In a loop over a sampler's steps, a weight of zero leaves the NaN of an empty mean."""
    return (
        [np.where(np.isfinite(x), x, x.dtype.type(0)) for x in grads]
        if has_empty_share()
        else grads
    )


def without_stand_in(counts: Any) -> Any:
    """Zeros, on a rank that has no share of the step."""
    return counts if _weight is None else counts * keras.ops.cast(_weight > 0, counts.dtype)


def _weighed(x: Any, what: str) -> Any:
    if x is None or what != _target:
        return x
    if _host.is_sparse(x):
        return type(x)(_weighed(x.values, what), x.indices, x.dense_shape)
    return x * keras.ops.cast(_weight, x.dtype)


def _set(weight: Any, target: str | None) -> None:
    global _weight, _target
    _weight, _target = weight, target
