"""Data-parallel training with PyTorch.

optimizer = kungfu.torch.DistributedOptimizer(optimizer, model.named_parameters())
kungfu.torch.broadcast_parameters(model.state_dict())
"""

from kungfu.torch._broadcast import (
    broadcast_optimizer_state,
    broadcast_parameters,
    broadcast_state,
)
from kungfu.torch._join import join
from kungfu.torch._optimizer import DistributedOptimizer

__all__ = [
    "DistributedOptimizer",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "broadcast_state",
    "join",
]
