"""Horovod 0.28's TensorFlow interface, on `kungfu.tensorflow`.

import kungfu.horovod.tensorflow as hvd
"""

from kungfu.horovod import _basics
from kungfu.horovod._basics import *  # noqa: F403
from kungfu.horovod.keras._compression import Compression, Compressor
from kungfu.horovod.keras._shared import allgather_object, broadcast_object, broadcast_variables
from kungfu.horovod.tensorflow._ops import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    grouped_allgather,
    grouped_allreduce,
    local_rank_op,
    local_size_op,
    process_set_included_op,
    rank_op,
    reducescatter,
    size_op,
)
from kungfu.horovod.tensorflow._training import (
    DistributedGradientTape,
    DistributedOptimizer,
    SyncBatchNormalization,
    broadcast_,
)

__all__ = [
    "Compression",
    "Compressor",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "SyncBatchNormalization",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_variables",
    "grouped_allgather",
    "grouped_allreduce",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]
__all__ += _basics.__all__
