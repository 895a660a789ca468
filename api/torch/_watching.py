"""Noticing that a script has changed a gradient since it was sent.

Torch's version counter misses writes through `.data`, through NumPy and by GradScaler. So a tensor
with memory of its own is marked copy-on-write, which the first write undoes without copying. Shared
memory cannot be marked: a tensor that lives there is a `Lodger`, and moves out before any use.

All this rests on private calls of torch's. Unless `can_watch` finds that they work, gradients stay
where they are, and are sent only once they are final.
"""

import logging
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any

import torch

logger = logging.getLogger("kungfu")

# Inside, a Lodger can be used where it is.
undisturbed = getattr(torch._C, "DisableTorchFunctionSubclass", nullcontext)
_untraced = getattr(torch._C, "_DisableTorchDispatch", nullcontext)


class Lodger(torch.Tensor):  # type: ignore[misc]
    """A `.grad` that lies in a bucket, between backward and the optimizer's step."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for leaf in _leaves((args, kwargs)):
            if type(leaf) is Lodger:
                move_out(leaf)
        with undisturbed():
            return function(*args, **(kwargs or {}))


@cache
def can_watch() -> bool:
    with suppress(Exception), torch.inference_mode(False), torch.no_grad():
        if nullcontext not in (undisturbed, _untraced) and all(_trials()):
            return True
    logger.warning(
        "PyTorch %s cannot show when a gradient changes. Training is as exact, but slower: "
        "gradients are reduced in step(), and not during backward.",
        torch.__version__,
    )
    return False


def _trials() -> Iterator[bool]:
    tensor = torch.zeros(2, device="cpu")
    yield not has_aliases(tensor)
    alias = tensor.data
    yield has_aliases(tensor)
    for write in (alias.zero_, alias.numpy):
        mark(tensor)
        yield is_unwritten(tensor)
        write()
        yield not is_unwritten(tensor)
    move_in(tensor, memory := torch.zeros(2, device="cpu"), Lodger)
    with undisturbed():
        yield tensor._base is None and tensor._version > 0
    tensor.add_(1)
    yield type(tensor) is torch.Tensor and not memory.any()


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _leaves(branch)
    else:
        yield tree


def move_in(tensor: Any, memory: Any, kind: type) -> None:
    """Frees the tensor's own memory. The object stays the same, for whoever else holds it."""
    tensor.__class__ = torch.Tensor
    tensor.data = memory
    torch.autograd.graph.increment_version(tensor)
    tensor.__class__ = kind


def move_out(tensor: Any, *, marked: bool = True) -> None:
    """Gives the tensor a copy of its values."""
    tensor.__class__ = torch.Tensor
    # The script may be in any mode, such as the tracing of torch.compile.
    with _untraced(), torch.inference_mode(False), torch.no_grad():
        tensor.data = tensor.clone()
        if marked:
            mark(tensor)


def mark(tensor: Any) -> None:
    with suppress(RuntimeError):  # Memory that torch does not own always counts as written.
        torch._lazy_clone(tensor)


def is_unwritten(tensor: Any) -> bool:
    return type(tensor) is Lodger or bool(torch._C._is_cow_tensor(tensor))


def is_sparse(grad: Any) -> bool:
    return grad is not None and type(grad) is not Lodger and bool(grad.is_sparse)


def has_aliases(grad: Any) -> bool:
    if type(grad) is not torch.Tensor or grad.is_sparse:
        return False
    storage = grad.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # `grad` and `storage`
