"""One parameter's place in a bucket, and the moving of its gradient in and out.

Until the optimizer synchronizes, `.grad` keeps the rank's own values. A reduction begun during
backward is only a guess that they are final, and a wrong guess costs a second one.

Where the bucket has an input apart from its output, the gradient itself moves there. That frees its
memory for the next layer's gradient, which saves more in page faults than the copy costs. Memory
that the script still reaches through a view of an earlier gradient is never used again.
"""

import weakref
from typing import Any

import torch

from kungfu._frameworks import _torch_private as private
from kungfu._frameworks._torch_tensors import dense_strides
from kungfu.torch._checks import _watched_tensors as watched


def gradient_dtype(parameter: Any) -> Any:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


class GradientSlot:
    """One parameter's part of a bucket. Call its methods inside `unwatched`."""

    def __init__(self, parameter: Any, predivide: float) -> None:
        self.parameter, self.passes, self.expected_passes = parameter, 0, 1
        self.stream: Any = None  # on which a GPU gradient was staged
        self._predivide, self._can_watch = predivide, private.can_watch()
        # Fused optimizers need a gradient laid out as its parameter is.
        self._layout = parameter.shape, dense_strides(parameter)
        # The tensor that was last given our memory, which the script may keep, and that memory.
        self._loan: tuple[weakref.ref[Any], Any] | None = None

    def place(self, source: Any, result: Any | None) -> None:
        """Takes its flat parts of the bucket. With no `result`, it is reduced where it lies."""
        self.take_back_memory()
        self.forget()
        self._lends = result is not None and self.parameter.numel() > 0
        if self._lends:
            # Made now, so that nothing is allocated while a gradient moves in. glibc then reuses
            # the freed gradient. Otherwise page faults doubled the time of backward.
            self._source = private.with_own_storage(source, *self._layout)
            self._result = private.with_own_storage(result, *self._layout)
        else:
            self._source = self._result = source.as_strided(*self._layout).data

    def forget(self) -> None:
        self._is_staged, self._version = False, 0
        self._staged: Any = None

    def is_movable(self) -> bool:
        """Whether the gradient can move: not if the script may reach it through another tensor."""
        if (grad := self.parameter.grad) is None or not self._can_watch or _is_unusual(grad):
            return False
        # A watch has looked for aliases already, before autograd added its own.
        if not watched.watch_of(grad):
            is_plain = type(grad) in (torch.Tensor, watched.BucketGradient)
            if not is_plain or private.has_aliases(grad, self.parameter):
                return False
        if self._borrower() is grad:
            return True
        if (grad.shape, grad.device) != (self._source.shape, self._source.device):
            return False
        if self._lends and grad.dtype != self._source.dtype:
            return False
        storage = grad.untyped_storage()
        is_whole = private.base_of(grad) is None and storage.nbytes() == grad.nbytes
        return bool(is_whole and storage.resizable())  # What NumPy shares is not resizable.

    def is_memory_kept(self) -> bool:
        """Whether the script uses our memory through a tensor that cannot be moved out of it."""
        if self._loan is None:
            return False
        if (grad := self._borrower()) is not None:
            return private.has_aliases(grad, self.parameter)
        return private.count_users(self._loan[1]) > 0

    def stage(self, is_movable: bool) -> None:
        """Puts the gradient into the bucket's input."""
        grad, source = self.parameter.grad, self._source
        if not (is_movable and self._borrower() is grad):
            self.take_back_memory()
        if grad is None or grad.shape != source.shape:
            source.zero_()
        elif grad.is_sparse:
            source.zero_().add_((grad / self._predivide).to(source))
        elif self._predivide != 1:
            torch.div(grad, self._predivide, out=source)
        else:
            source.copy_(grad)  # Does nothing if it has moved in already.
        if source.is_cuda:
            self.stream = torch.cuda.current_stream(source.device)
        self.forget()
        if grad is None:
            self._is_staged = True
        elif is_movable:
            if self._lends:
                self._lend(grad, source, watched.BucketGradient)
            else:
                private.mark(grad)
            self._is_staged, self._staged, self._version = True, grad, private.version_of(grad)

    def is_current(self) -> bool:
        """Whether what was staged is known to be the parameter's gradient still."""
        grad = self.parameter.grad
        if not self._is_staged or grad is not self._staged:
            return False
        if grad is None:
            return True
        return private.version_of(grad) == self._version and watched.is_unwritten(grad)

    def deliver(self) -> None:
        """Makes the bucket's result the gradient."""
        parameter, result = self.parameter, self._result
        if (grad := parameter.grad) is None or _is_unusual(grad):
            if self._lends:
                self._loan = weakref.ref(grad := result.data), result
            else:
                grad = result.to(gradient_dtype(parameter), copy=True)
            parameter.grad = grad
        elif self._lends and self.is_movable():
            self._lend(grad, result, torch.Tensor)
        else:
            # `x.data = grad` made an alias unseen, which it must keep.
            if type(grad) is watched.BucketGradient:
                grad.__class__ = torch.Tensor
            grad.copy_(result)
        if self._predivide != 1:
            grad.mul_(self._predivide)

    def take_back_memory(self) -> None:
        """Moves the gradient out. One with aliases stays, and its memory is never used again."""
        if (grad := self._borrower()) is not None and not private.has_aliases(grad, self.parameter):
            watched.move_out(grad)
        self._loan = None

    def _borrower(self) -> Any:
        if self._loan is None or (tensor := self._loan[0]()) is None:
            return None
        return tensor if tensor.untyped_storage() is self._loan[1].untyped_storage() else None

    def _lend(self, grad: Any, memory: Any, kind: type) -> None:
        self._loan = weakref.ref(grad), memory
        watched.move_in(grad, memory, kind)


def _is_unusual(grad: Any) -> bool:
    return bool(grad.is_sparse or grad.requires_grad or grad.is_inference())
