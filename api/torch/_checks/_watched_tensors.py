"""Noticing that a script uses a gradient, or has changed it since it was sent.

A `Watched` tensor reports its first use. From then on, torch's version counter misses writes
through `.data`, through NumPy and by GradScaler. So a tensor with memory of its own is marked
copy-on-write, which the first write undoes without copying. Shared memory cannot be marked: a
tensor that lives there is a `Lodger`, and moves out before any use.

All this rests on private calls of torch's. Unless `can_watch` finds that they work, gradients stay
where they are, are compared with copies, and are sent only once they are final.
"""

import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import torch

logger = logging.getLogger("kungfu")

# Inside, a watched tensor can be used unnoticed, and where it is.
undisturbed = getattr(torch._C, "DisableTorchFunctionSubclass", nullcontext)
_untraced = getattr(torch._C, "_DisableTorchDispatch", nullcontext)

# Without their underscores. Each is linear in its first argument, or overwrites it.
_SHIFTS = {"add", "sub", "iadd", "isub", "radd"}
_LINEAR = _SHIFTS | {"mul", "div", "neg", "imul", "idiv", "itruediv", "truediv", "rmul"}
_LINEAR |= {"data", "detach", "getitem", "setitem", "masked_fill", "zero", "fill", "copy"}
_LINEAR |= {_UNSCALE := "amp_foreach_non_finite_check_and_unscale"}
# These say nothing of the values.
_FORM = {"shape", "size", "numel", "dim", "ndim", "dtype", "device", "is_cuda", "is_sparse"}


class Watched(torch.Tensor):  # type: ignore[misc]
    """A `.grad` that the script has not read, between backward and the optimizer's step."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, watched = _name_of(function), []
        for leaf in () if name in _FORM else _leaves((args, kwargs)):
            if type(leaf) is Lodger:
                move_out(leaf)
            if type(leaf) is Watched:
                if watch := watch_of(leaf):
                    watched.append(watch)
                else:
                    stop_watching(leaf)
        with undisturbed():
            # A copy of what autograd.grad returned may yet become the gradient.
            is_linear = name in _LINEAR or (name == "clone" and watched and watched[0].is_by_hand)
            if not (is_linear and _only_first_is_watched(name, args, kwargs, watched)):
                while watched:
                    watched.pop().note_read()
            if name == "data" and len(args) == 1:
                function = torch.detach  # The same, but writes to it advance the version.
            result = function(*args, **(kwargs or {}))
            for watch in watched:
                watch.note_linear(result, shifts=name in _SHIFTS)
                if name == _UNSCALE:
                    watch.found_inf = args[1]
            return result


class Lodger(Watched):
    """A `.grad` that lies in a bucket."""


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(function.__self__, "__name__", "")
    return str(name.removeprefix("_foreach").strip("_"))


def _only_first_is_watched(name: str, args: Any, kwargs: Any, watched: list[Any]) -> bool:
    if not args or (kwargs and kwargs.keys() - {"alpha"}):
        return False
    if name in ("data", "setitem"):  # As `grad.data /= n` and `grad[i] *= 0` end.
        return all(watch is watch_of(args[0]) for watch in watched)
    return len(watched) == sum(isinstance(leaf, Watched) for leaf in _leaves(args[0]))


def watch_of(tensor: Any) -> Any:
    reference = getattr(tensor, "_kungfu_watch", None)
    return reference and reference()


def start_watching(tensor: Any, watch: Any) -> bool:
    """False for anything but a plain tensor or a Lodger that nobody watches yet."""
    if type(tensor) not in (torch.Tensor, Watched, Lodger) or watch_of(tensor):
        return False
    if type(tensor) is torch.Tensor:
        tensor.__class__ = Watched
    tensor._kungfu_watch = weakref.ref(watch)
    return True


def stop_watching(tensor: Any) -> None:
    vars(tensor).pop("_kungfu_watch", None)
    if type(tensor) is Watched:
        tensor.__class__ = torch.Tensor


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
    owner = torch.zeros(2, device="cpu")
    owner.grad = tensor = torch.zeros(2, device="cpu")
    yield not has_aliases(tensor, owner)
    alias = tensor.data
    yield has_aliases(tensor, owner)
    for write in (alias.zero_, alias.numpy):
        mark(tensor)
        yield is_unwritten(tensor)
        write()
        yield not is_unwritten(tensor)
    move_in(tensor, memory := for_lending(torch.zeros(2, device="cpu"), [2], [1]), Lodger)
    with undisturbed():
        yield tensor._base is None and tensor._version > 0 and count_users(memory) == 1
    tensor.add_(1)
    yield type(tensor) is torch.Tensor and not memory.any() and count_users(memory) == 0


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _leaves(branch)
    else:
        yield tree


@contextmanager
def _plainly() -> Iterator[None]:
    """The script may be in any mode, such as the tracing of torch.compile."""
    with _untraced(), torch.inference_mode(False), torch.no_grad():
        yield


def move_in(tensor: Any, memory: Any, kind: type) -> None:
    """Frees the tensor's own memory. The object stays the same, for whoever else holds it."""
    tensor.__class__ = torch.Tensor
    tensor.data = memory
    torch.autograd.graph.increment_version(tensor)
    if watch := watch_of(tensor):
        watch.note_linear()
    tensor.__class__ = kind


def move_out(tensor: Any) -> None:
    """Gives the tensor a copy of its values."""
    tensor.__class__ = torch.Tensor
    with _plainly():
        tensor.data = tensor.clone()
        mark(tensor)
    if watch_of(tensor):
        tensor.__class__ = Watched


def snapshot(tensor: Any, *, lazily: bool) -> Any:
    """A copy. A lazy one takes no memory until the tensor is written."""
    with _plainly():
        # Memory that NumPy or a bucket shares is not resizable.
        if lazily and not tensor.is_sparse and tensor.untyped_storage().resizable():
            with suppress(RuntimeError):
                return torch._lazy_clone(tensor)
        return tensor.clone()


def mark(tensor: Any) -> None:
    with suppress(RuntimeError):  # Memory that torch does not own always counts as written.
        torch._lazy_clone(tensor)


def is_unwritten(tensor: Any) -> bool:
    if type(tensor) is Lodger:
        return True
    return not tensor.is_sparse and bool(torch._C._is_cow_tensor(tensor))


def for_lending(memory: Any, shape: Any, strides: Any) -> Any:
    """A tensor in that flat memory, with a storage of its own, whose users can be counted."""
    flat = torch.frombuffer(memory.view(torch.uint8).numpy(), dtype=memory.dtype)
    tensor = flat.as_strided(shape, strides).data
    tensor.untyped_storage()._lender = weakref.ref(tensor)
    return tensor


def count_users(tensor: Any) -> int:
    """How many tensors share its storage, apart from the one that `for_lending` made."""
    storage = tensor.untyped_storage()
    is_lent = hasattr(storage, "_lender") and storage._lender() is not None
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1 - is_lent  # One is `storage`.


def has_aliases(grad: Any, owner: Any) -> bool:
    """Whether anything else may point into its memory. `owner` is, or was, its parameter."""
    with undisturbed():
        # DLPack holds the tensor itself.
        is_held = grad._use_count() > 1 + (owner.grad is grad)
        return not grad.is_sparse and (is_held or count_users(grad) > 1)
