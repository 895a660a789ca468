"""Noticing that a script has changed a gradient since it was sent.

Torch's version counter misses writes through `.data`, through NumPy and by GradScaler. So a tensor
with memory of its own is marked copy-on-write, which the first write undoes without copying. Shared
memory cannot be marked: a tensor that lives there is a `Lodger`, and moves out before any use.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

# Inside, a Lodger can be used where it is.
undisturbed = torch._C.DisableTorchFunctionSubclass


class Lodger(torch.Tensor):  # type: ignore[misc]
    """A `.grad` that lies in a bucket, between backward and the optimizer's step."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            if type(leaf) is Lodger:
                move_out(leaf)
        with undisturbed():
            return function(*args, **(kwargs or {}))


def move_in(tensor: Any, memory: Any, kind: type) -> None:
    """Frees the tensor's own memory. The object stays the same, for whoever else holds it."""
    tensor.__class__ = torch.Tensor
    tensor.data = memory
    torch.autograd.graph.increment_version(tensor)
    tensor.__class__ = kind


def move_out(tensor: Any) -> None:
    """Gives the tensor a marked copy of its values."""
    tensor.__class__ = torch.Tensor
    # The script may be in any mode, such as the tracing of torch.compile.
    with torch._C._DisableTorchDispatch(), torch.inference_mode(False), torch.no_grad():
        tensor.data = tensor.clone()
        mark(tensor)


def mark(tensor: Any) -> None:
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:
        pass  # Torch does not own the memory, so the tensor always counts as written.


def is_unwritten(tensor: Any) -> bool:
    return type(tensor) is Lodger or bool(torch._C._is_cow_tensor(tensor))


def is_sparse(grad: Any) -> bool:
    return grad is not None and type(grad) is not Lodger and bool(grad.is_sparse)


def has_aliases(grad: Any) -> bool:
    if type(grad) is not torch.Tensor or grad.is_sparse:
        return False
    storage = grad.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # `grad` and `storage`
