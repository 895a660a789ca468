"""Callbacks for `model.fit`, on every back end of Keras."""

from kungfu.tensorflow._fit._callbacks import (
    BroadcastGlobalVariablesCallback,
    MetricAverageCallback,
)
from kungfu.tensorflow._fit._learning_rate import (
    LearningRateScheduleCallback,
    LearningRateWarmupCallback,
)
from kungfu.tensorflow._fit._policies import PolicyCallback

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
    "PolicyCallback",
]
