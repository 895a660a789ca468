"""Collectives under KungFu's names."""

from kungfu.torch.ops.collective import (
    all_gather,
    all_reduce_fn,
    broadcast_parameters,
    inplace_all_reduce_async_op,
    inplace_all_reduce_op,
    inplace_broadcast_async_op,
    wait_all_handles,
    wait_handle,
)

__all__ = [
    "all_gather",
    "all_reduce_fn",
    "broadcast_parameters",
    "inplace_all_reduce_async_op",
    "inplace_all_reduce_op",
    "inplace_broadcast_async_op",
    "wait_all_handles",
    "wait_handle",
]
