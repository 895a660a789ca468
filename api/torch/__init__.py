"""Data-parallel training with PyTorch.

optimizer = kungfu.torch.DistributedOptimizer(optimizer, model.named_parameters())
kungfu.torch.broadcast_parameters(model)
"""

from kungfu.torch import elastic, ops, optimizers
from kungfu.torch._batch_norm import SyncBatchNorm
from kungfu.torch._broadcasting._state import (
    broadcast_optimizer_state,
    broadcast_parameters,
    broadcast_state,
)
from kungfu.torch._collectives import all_gather, all_reduce, all_to_all, broadcast, reduce_scatter
from kungfu.torch._join import join
from kungfu.torch._metrics import average_metrics
from kungfu.torch._mixins._synchronous import DistributedOptimizer
from kungfu.torch._ranks import (
    current_cluster_size,
    current_local_rank,
    current_local_size,
    current_rank,
    get_cuda_index,
    nccl_built,
    run_barrier,
)
from kungfu.torch._sampler import ShardSampler

__all__ = [
    "DistributedOptimizer",
    "ShardSampler",
    "SyncBatchNorm",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "average_metrics",
    "broadcast",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "broadcast_state",
    "current_cluster_size",
    "current_local_rank",
    "current_local_size",
    "current_rank",
    "elastic",
    "get_cuda_index",
    "join",
    "nccl_built",
    "ops",
    "optimizers",
    "reduce_scatter",
    "run_barrier",
]
