"""Horovod 0.28's Keras interface, on every back end of Keras 3.

import kungfu.horovod.keras as hvd
"""

from kungfu.horovod import _basics
from kungfu.horovod._basics import *  # noqa: F403
from kungfu.horovod.keras import callbacks
from kungfu.horovod.keras._compression import Compression, Compressor
from kungfu.horovod.keras._functions import (
    DistributedOptimizer,
    allgather,
    allreduce,
    broadcast,
    load_model,
    reducescatter,
)
from kungfu.horovod.keras._shared import allgather_object, broadcast_object, broadcast_variables

__all__ = [
    "Compression",
    "Compressor",
    "DistributedOptimizer",
    "allgather",
    "allgather_object",
    "allreduce",
    "broadcast",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "load_model",
    "reducescatter",
]
__all__ += _basics.__all__
