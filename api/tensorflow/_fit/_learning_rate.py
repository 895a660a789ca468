"""Callbacks that set the learning rate as the epochs pass."""

import math
from collections.abc import Callable
from typing import Any

import keras

import kungfu
from kungfu.tensorflow._fit._base import KungFuCallback
from kungfu.tensorflow._internals._keras import velocities
from kungfu.tensorflow._models import innermost


class LearningRateScheduleCallback(KungFuCallback):
    """From `start_epoch` until `end_epoch`, sets the rate to `initial_lr * multiplier(epoch)`.

    Without `staircase` it does so each step, and `epoch` has a fraction. A `multiplier` that is a
    number stands for itself. `momentum_correction` rescales the velocity to each new rate.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: float = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None or not 0 <= initial_lr < math.inf:
            raise ValueError(f"initial_lr must be a number of at least 0, not {initial_lr!r}")
        self.initial_lr, self.multiplier = initial_lr, multiplier
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase = staircase or not callable(multiplier)
        self.momentum_correction, self.steps_per_epoch = momentum_correction, steps_per_epoch
        self._epoch = 0

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        if not isinstance(self.model.optimizer.learning_rate, keras.Variable):
            raise ValueError(
                f"{type(self).__name__} cannot set a learning rate that follows a schedule. "
                "Give the optimizer a number."
            )
        if not self.staircase and not self._steps():
            raise ValueError(
                f"{type(self).__name__} cannot tell how long an epoch is. Pass steps_per_epoch."
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        if self.staircase:
            self._adjust(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self.staircase:
            step = batch + self.params.get("resumed_at_step", 0)
            self._adjust(self._epoch + step / self._steps())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs["lr"] = float(self.model.optimizer.learning_rate.numpy())

    def _steps(self) -> Any:
        return self.steps_per_epoch or self.params.get("steps")

    def _adjust(self, epoch: float) -> None:
        end = math.inf if self.end_epoch is None else self.end_epoch
        if not self.start_epoch <= self._epoch < end:
            return
        factor = self.multiplier(epoch) if callable(self.multiplier) else self.multiplier
        optimizer = innermost(self.model.optimizer)
        old, new = float(optimizer.learning_rate.numpy()), float(self.initial_lr * factor)
        optimizer.learning_rate.assign(new)
        if self.momentum_correction and old not in (0, new):
            self._correct_momentum(optimizer, new / old)

    def _correct_momentum(self, optimizer: Any, ratio: float) -> None:
        for velocity in velocities(optimizer):
            velocity.assign(velocity * ratio)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate, step by step, from `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        if not 0 <= warmup_epochs < math.inf:
            raise ValueError(f"warmup_epochs must be at least 0, not {warmup_epochs!r}")

        def multiplier(epoch: float) -> float:
            done = self._progress(epoch, warmup_epochs)
            return float(done + (1 - done) / kungfu.size())

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and kungfu.rank() == 0 and epoch + 1 == math.ceil(self.end_epoch or 0):
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self.initial_lr:g}.")

    def _progress(self, epoch: float, warmup_epochs: float) -> Any:
        """The share of the warm-up done by the step's end, so the last one has the full rate."""
        return min(1, (epoch + self.steps_per_execution / self._steps()) / warmup_epochs)
