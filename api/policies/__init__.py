"""Training that adjusts itself: hooks that watch a job, and change it on all ranks at once."""

from kungfu.policies._batch_size import NoiseScaleBatchSize
from kungfu.policies._runner import Policy, PolicyRunner
from kungfu.policies._size import ScheduledSize, ThroughputSize
from kungfu.policies._strategy import SwitchStrategy

__all__ = [
    "NoiseScaleBatchSize",
    "Policy",
    "PolicyRunner",
    "ScheduledSize",
    "SwitchStrategy",
    "ThroughputSize",
]
