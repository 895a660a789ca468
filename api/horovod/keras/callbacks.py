"""Horovod's Keras callbacks."""

from collections.abc import Iterable
from typing import Any

from kungfu.horovod._process_sets import ProcessSet, global_process_set, rank_within
from kungfu.horovod.keras._functions import group_getter
from kungfu.tensorflow import callbacks
from kungfu.tensorflow._internals._keras import trained_variables
from kungfu.tensorflow._local_variables import LocalVariables, may_differ
from kungfu.tensorflow._models import innermost

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BroadcastGlobalVariablesCallback(callbacks.BroadcastGlobalVariablesCallback):
    """Gives every rank the weights and optimizer state of `root_rank`, as `fit` begins."""

    broadcast_done = False
    _local = LocalVariables()  # This one stays empty.

    def __init__(
        self,
        root_rank: int,
        device: str = "",
        local_variables: Any = None,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__()
        self.root_rank, self.device = root_rank, device
        local = () if local_variables is None else local_variables
        for variable in (
            local if isinstance(local, Iterable) and not _is_variable(local) else [local]
        ):
            self.register_local_var(variable)
        self._root = rank_within(process_set, root_rank, "root_rank")
        self.equal_weights_in = group_getter(process_set)

    def register_local_var(self, var: Any) -> None:
        """Leaves `var`, and the optimizer's state for it, out of the broadcast."""
        if not _is_variable(var):
            raise ValueError(f"local_variables must be variables, not a {type(var).__name__}")
        self._local = self._local or LocalVariables()
        self._local.add(var)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(batch, logs)
        self.broadcast_done = True

    def _is_local(self, variable: Any) -> bool:
        # Horovod broadcasts only once, so a later `fit` must not undo a rank's own training.
        return variable in self._local or (self.broadcast_done and may_differ(variable))


def _is_variable(x: Any) -> bool:
    return hasattr(x, "assign")


class MetricAverageCallback(callbacks.MetricAverageCallback):
    """Replaces each epoch's metrics with their means over the ranks."""

    def __init__(self, device: str = "") -> None:
        super().__init__()


class LearningRateScheduleCallback(callbacks.LearningRateScheduleCallback):
    """From `start_epoch` until `end_epoch`, sets the rate to `initial_lr * multiplier(epoch)`.

    A `multiplier` that is a number stands for `multiplier ** (epoch - start_epoch)`.
    """

    _extra_look_ahead = 0.0

    def __init__(
        self, initial_lr: float, multiplier: Any, start_epoch: float = 0, *args: Any, **options: Any
    ) -> None:
        def power(epoch: float) -> Any:
            return multiplier ** (epoch - start_epoch)

        function = multiplier if callable(multiplier) else power
        super().__init__(initial_lr, function, start_epoch, *args, **options)

    def _correct_momentum(self, optimizer: Any, ratio: float) -> None:
        super()._correct_momentum(optimizer, ratio)
        # Horovod scales the momentum factor for one step, and Nesterov's rule uses that twice.
        steps = self.steps_per_execution * (optimizer.gradient_accumulation_steps or 1)
        if steps == 1 and getattr(optimizer, "nesterov", False):
            self._extra_look_ahead = optimizer.momentum * (ratio - 1)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        extra, self._extra_look_ahead = self._extra_look_ahead, 0.0
        if extra:
            optimizer = innermost(self.model.optimizer)
            pairs = zip(trained_variables(optimizer), optimizer.momentums, strict=True)
            for variable, velocity in pairs:
                if velocity is not None:
                    variable.assign_add(velocity * extra)


class LearningRateWarmupCallback(
    callbacks.LearningRateWarmupCallback, LearningRateScheduleCallback
):
    """Raises the rate, step by step, from `initial_lr / size()` to `initial_lr`."""

    def _progress(self, epoch: float, warmup_epochs: float) -> Any:
        # It passes 1 if the warm-up ends within an epoch.
        return (epoch + 1 / self._steps()) / warmup_epochs
