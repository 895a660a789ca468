"""Horovod's Keras callbacks."""

from kungfu.horovod._process_sets import ProcessSet, global_process_set, rank_within
from kungfu.horovod.keras._shared import finder
from kungfu.tensorflow import callbacks
from kungfu.tensorflow.callbacks import LearningRateScheduleCallback, LearningRateWarmupCallback

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BroadcastGlobalVariablesCallback(callbacks.BroadcastGlobalVariablesCallback):
    """Gives every rank the weights and optimizer state of `root_rank`, as `fit` begins."""

    def __init__(
        self, root_rank: int, device: str = "", process_set: ProcessSet = global_process_set
    ) -> None:
        super().__init__()
        self._root = rank_within(process_set, root_rank, "root_rank")
        self._group = finder(process_set)


class MetricAverageCallback(callbacks.MetricAverageCallback):
    """Replaces each epoch's metrics with their means over the ranks."""

    def __init__(self, device: str = "") -> None:
        super().__init__()
