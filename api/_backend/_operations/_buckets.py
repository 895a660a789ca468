"""Moves DDP's gradient buckets into shared memory, where a host's ranks need no staging.

A bucket lives for the whole training run, so one copy pays for every later step. Moving it is what
`Tensor.share_memory_` does: views follow, but raw pointers would not. So only tensors that DDP's
reducer made and passed are moved, never one of the user's.
"""

from contextlib import suppress
from types import FrameType

from kungfu._backend._operations._tensors import Tensor
from kungfu._frameworks._torch_distributed import BACKWARD_FUNCTION, move_storage
from kungfu.native import Arena

# Below this, staging stays in the cache and costs next to nothing.
_SMALLEST_BYTES = 256 << 10


def share_if_bucket(tensor: Tensor, caller: FrameType | None, arena: Arena | None) -> None:
    """Moves `tensor` if DDP's reducer has passed it. `caller` is the nearest Python frame."""
    if arena is None or caller is None or caller.f_code.co_name != BACKWARD_FUNCTION:
        return
    if not tensor.is_cpu or tensor.is_sparse or tensor.nbytes < _SMALLEST_BYTES:
        return
    storage = tensor.untyped_storage()
    # A storage that NumPy has seen, or that has been moved before, is not resizable.
    if storage.resizable() and not storage.is_shared():
        with suppress(MemoryError, OSError):  # It is as correct where it is.
            move_storage(storage, arena.allocate)
