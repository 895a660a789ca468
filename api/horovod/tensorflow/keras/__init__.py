"""The same as `kungfu.horovod.keras`, because `tf.keras` is Keras 3."""

import sys

from kungfu.horovod.keras import *  # noqa: F403
from kungfu.horovod.keras import __all__ as __all__
from kungfu.horovod.keras import callbacks, elastic

sys.modules[f"{__name__}.callbacks"] = callbacks
sys.modules[f"{__name__}.elastic"] = elastic
