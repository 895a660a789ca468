"""Horovod 0.28's TensorFlow interface, on `kungfu.tensorflow`.

import kungfu.horovod.tensorflow as hvd
"""

from kungfu.horovod import _basics
from kungfu.horovod._basics import *  # noqa: F403
from kungfu.horovod.keras._compression import Compression, Compressor
from kungfu.horovod.keras._functions import (
    allgather_object,
    broadcast_global_variables,
    broadcast_object,
    broadcast_variables,
)
from kungfu.horovod.tensorflow import _ops, elastic
from kungfu.horovod.tensorflow._ops import *  # noqa: F403
from kungfu.horovod.tensorflow._training import (
    DistributedGradientTape,
    DistributedOptimizer,
    PartialDistributedGradientTape,
    SyncBatchNormalization,
)

__all__ = [
    "Compression",
    "Compressor",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
    "SyncBatchNormalization",
    "allgather_object",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_variables",
    "elastic",
]
__all__ += _basics.__all__ + _ops.__all__
