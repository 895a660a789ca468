"""Callbacks that keep the ranks' models and logs the same."""

from collections.abc import Callable
from functools import wraps
from numbers import Real
from typing import Any

import keras
import numpy as np

import kungfu
from kungfu import Group, _state
from kungfu.tensorflow import _host
from kungfu.tensorflow._broadcast import broadcast_model
from kungfu.tensorflow._errors import original_errors


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """With one of these among its callbacks, `fit` raises KungFu's own errors."""

    def on_train_begin(self, logs: Any = None) -> None:
        step = self.model.train_function
        if step is None or hasattr(step, "keeps_errors"):
            return

        @wraps(step)
        def guarded(*args: Any) -> Any:
            with original_errors():
                try:
                    return step(*args)
                finally:
                    _host.settle()

        guarded.keeps_errors = True  # type: ignore[attr-defined]
        self.model.train_function = guarded

    def read_back(self) -> None:
        """JAX trains on copies of the variables, which asking for the model writes back."""
        _ = self.model


class BroadcastGlobalVariablesCallback(Callback):
    """Gives every rank the weights and optimizer state of rank 0, as `fit` begins.

    A model that makes its weights in the first step is broadcast after that step.
    """

    def __init__(self, with_keras: bool = False) -> None:
        super().__init__()
        self._root = 0
        self._group: Callable[[], Group] = _state.join
        self._sent: int | None = None
        self._is_first_step = False

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._is_first_step, self._sent = True, None
        if self._group().consensus(str(len(self.model.weights))):
            self._broadcast()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._is_first_step:
            self._is_first_step = False
            if len(self.model.weights) != self._sent:
                self._broadcast()

    def _broadcast(self) -> None:
        self._sent = len(self.model.weights)
        broadcast_model(self.model, self.model.optimizer, self._root, self._group)


class MetricAverageCallback(Callback):
    """Replaces each epoch's metrics with their means over the ranks that have them.

    Put it before the callbacks that read them, such as `EarlyStopping`, so that all ranks decide
    alike.
    """

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        _host.settle()
        own = {key: _as_numbers(value) for key, value in (logs or {}).items()}
        everyone = kungfu.all_gather_object({k: x for k, x in own.items() if x is not None})
        for key in dict.fromkeys(key for theirs in everyone for key in theirs):
            mean = np.mean([theirs[key] for theirs in everyone if key in theirs], axis=0)
            if logs is not None:
                logs[key] = mean if mean.ndim else float(mean)


def _as_numbers(value: Any) -> Any:
    if not (isinstance(value, Real | np.ndarray) or keras.ops.is_tensor(value)):
        return None
    array = keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)
    return None if array.dtype.kind in "OSU" else array.astype("float64")
