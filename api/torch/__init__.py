"""Data-parallel training with PyTorch.

optimizer = kungfu.torch.DistributedOptimizer(optimizer, model.named_parameters())
kungfu.torch.broadcast_parameters(model)
"""

import os

import kungfu
from kungfu.info import nccl_built
from kungfu.torch import elastic, ops, optimizers
from kungfu.torch._batch_norm import SyncBatchNorm
from kungfu.torch._broadcasting._state import (
    broadcast_optimizer_state,
    broadcast_parameters,
    broadcast_state,
)
from kungfu.torch._calls._tracker import tracker_of
from kungfu.torch._collectives import all_gather, all_reduce, all_to_all, broadcast, reduce_scatter
from kungfu.torch._join import join
from kungfu.torch._metrics import average_metrics
from kungfu.torch._mixins._synchronous import DistributedOptimizer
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


# KungFu's names for a worker's place in the job.
current_rank, current_cluster_size = kungfu.rank, kungfu.size
current_local_rank, current_local_size = kungfu.local_rank, kungfu.local_size


def run_barrier() -> None:
    tracker_of(None).run("barrier")


def get_cuda_index() -> int:
    """The index, among the GPUs that this process can see, of the one that it should use."""
    own = os.environ.get("KUNGFU_CUDA_VISIBLE_DEVICES")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return int(own) if own and own.isdecimal() else kungfu.local_rank()
    visible = [entry.strip() for entry in listed.split(",")]
    if own in visible:
        return visible.index(own)
    # Other launchers show a rank either its own GPU or all of the host's.
    return 0 if len(visible) == 1 else kungfu.local_rank()
