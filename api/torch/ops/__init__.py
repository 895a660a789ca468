"""Collectives under KungFu's names."""

from kungfu.torch.ops.collective import *  # noqa: F403
from kungfu.torch.ops.collective import __all__ as __all__
