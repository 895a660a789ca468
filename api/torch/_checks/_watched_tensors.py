"""Tensor subclasses that notice when a script uses a gradient, or changes one that has been sent.

A `WatchedTensor` reports its first use. From then on, torch's version counter misses writes through
`.data`, through NumPy and by GradScaler. So a tensor that owns its memory is marked copy-on-write.
Shared memory cannot be marked: a tensor that lies there is a `BucketGradient`, and moves out before
any use.

Unless `can_watch()`, gradients stay where they are, are compared with copies, and are sent only
once they are final.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import torch

from kungfu._frameworks import _torch_private as private

# Functions, without their underscores. Each is linear in its first argument, or overwrites it.
_SHIFTS = {"add", "sub", "iadd", "isub", "radd"}
_LINEAR = _SHIFTS | {"mul", "div", "neg", "imul", "idiv", "itruediv", "truediv", "rmul"}
_LINEAR |= {"data", "detach", "getitem", "setitem", "masked_fill", "zero", "fill", "copy"}
_LINEAR |= {private.UNSCALE}
# These say nothing of the values.
_FORM = {"shape", "size", "numel", "dim", "ndim", "dtype", "device", "is_cuda", "is_sparse"}


class WatchedTensor(torch.Tensor):  # type: ignore[misc]
    """A `.grad` that the script has not read, between backward and the optimizer's step."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, watched = _name_of(function), []
        for leaf in () if name in _FORM else _leaves((args, kwargs)):
            if type(leaf) is BucketGradient:
                move_out(leaf)
            if type(leaf) is WatchedTensor:
                if watch := watch_of(leaf):
                    watched.append(watch)
                else:
                    stop_watching(leaf)
        with private.unwatched():
            # A copy of what autograd.grad returned may yet become the gradient.
            is_linear = name in _LINEAR or (name == "clone" and watched and watched[0].is_manual)
            if not (is_linear and _only_first_is_watched(name, args, kwargs, watched)):
                while watched:
                    watched.pop().note_read()
            if name == "data" and len(args) == 1:
                function = torch.detach  # The same, but writes to it advance the version.
            result = function(*args, **(kwargs or {}))
            for watch in watched:
                watch.note_linear(result, shifts=name in _SHIFTS)
                if name == private.UNSCALE:
                    watch.found_inf = args[1]
            return result


class BucketGradient(WatchedTensor):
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
    return len(watched) == sum(isinstance(leaf, WatchedTensor) for leaf in _leaves(args[0]))


def watch_of(tensor: Any) -> Any:
    reference = getattr(tensor, "_kungfu_watch", None)
    return reference and reference()


def start_watching(tensor: Any, watch: Any) -> bool:
    """Reports its uses to `watch`. False for a foreign subclass, or one that has a watch."""
    if type(tensor) not in (torch.Tensor, WatchedTensor, BucketGradient) or watch_of(tensor):
        return False
    if type(tensor) is torch.Tensor:
        tensor.__class__ = WatchedTensor  # `as_subclass` would miss whoever holds it already.
    tensor._kungfu_watch = weakref.ref(watch)
    return True


def stop_watching(tensor: Any) -> None:
    vars(tensor).pop("_kungfu_watch", None)
    if type(tensor) is WatchedTensor:
        tensor.__class__ = torch.Tensor


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _leaves(branch)
    else:
        yield tree


def move_in(tensor: Any, memory: Any, kind: type) -> None:
    """Points the tensor at a bucket's memory, and frees its own. The object stays the same."""
    tensor.__class__ = torch.Tensor
    tensor.data = memory
    torch.autograd.graph.increment_version(tensor)
    if watch := watch_of(tensor):
        watch.note_linear()
    tensor.__class__ = kind


def move_out(tensor: Any) -> None:
    """Moves a tensor out of its bucket, into memory of its own."""
    tensor.__class__ = torch.Tensor
    with private.plain_mode():
        tensor.data = tensor.clone()
        private.mark(tensor)
    if watch_of(tensor):
        tensor.__class__ = WatchedTensor


def is_unwritten(tensor: Any) -> bool:
    """Whether nothing has written to it since it was marked, or moved into a bucket."""
    return type(tensor) is BucketGradient or private.is_marked(tensor)
