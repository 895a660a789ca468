"""Horovod 0.28's PyTorch interface, on `kungfu.torch`.

import kungfu.horovod.torch as hvd
"""

from kungfu.horovod import _basics
from kungfu.horovod._basics import *  # noqa: F403
from kungfu.horovod.torch import _moving, _reducing, _training, elastic
from kungfu.horovod.torch._compression import Compression, Compressor
from kungfu.horovod.torch._handles import poll, synchronize
from kungfu.horovod.torch._moving import *  # noqa: F403
from kungfu.horovod.torch._reducing import *  # noqa: F403
from kungfu.horovod.torch._training import *  # noqa: F403
from kungfu.torch import SyncBatchNorm

__all__ = ["Compression", "Compressor", "SyncBatchNorm", "elastic", "poll", "synchronize"]
__all__ += _basics.__all__ + _moving.__all__ + _reducing.__all__ + _training.__all__
