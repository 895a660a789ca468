"""Moves DDP's gradient buckets into shared memory, where a host's ranks need no staging.

A bucket lives for the whole training run, so one copy pays for every later step. Moving it is what
`Tensor.share_memory_` does: views follow, but raw pointers would not. So only tensors that DDP's
reducer made and passed are moved, never one of the user's.
"""

from contextlib import suppress
from types import FrameType

import torch

from kungfu._backend._tensors import Tensor
from kungfu.native import Arena

# Below this, staging stays in the cache and costs next to nothing.
_SMALLEST_BYTES = 256 << 10


def share_if_bucket(tensor: Tensor, caller: FrameType | None, arena: Arena | None) -> None:
    # The reducer is C++, so the nearest Python frame is the one that started the backward pass.
    if caller is None or caller.f_code.co_name != "_engine_run_backward" or arena is None:
        return
    if not tensor.is_cpu or tensor.is_sparse or tensor.nbytes < _SMALLEST_BYTES:
        return
    storage = tensor.untyped_storage()
    # A storage that NumPy has seen, or that has been moved before, is not resizable.
    if storage.resizable() and not storage.is_shared() and hasattr(storage, "_swap_data_ptr_"):
        # It is as correct where it is, and the private call may change or refuse.
        with suppress(MemoryError, OSError, RuntimeError, TypeError):
            memory = torch.frombuffer(arena.allocate(storage.nbytes()), dtype=torch.uint8)
            storage._swap_data_ptr_(memory.untyped_storage().copy_(storage))
