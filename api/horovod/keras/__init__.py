"""Horovod 0.28's Keras interface, on every back end of Keras 3.

import kungfu.horovod.keras as hvd
"""

from kungfu.horovod import _basics
from kungfu.horovod._basics import *  # noqa: F403
from kungfu.horovod.keras import _functions, callbacks, elastic
from kungfu.horovod.keras._compression import Compression, Compressor
from kungfu.horovod.keras._functions import *  # noqa: F403
from kungfu.horovod.keras._optimizer import (
    DistributedOptimizer,
    PartialDistributedOptimizer,
    load_model,
)

__all__ = [
    "Compression",
    "Compressor",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "callbacks",
    "elastic",
    "load_model",
]
__all__ += _basics.__all__ + _functions.__all__
