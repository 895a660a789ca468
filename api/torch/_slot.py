"""One parameter's place in a bucket, and the moving of its gradient in and out.

Until the optimizer synchronizes, `.grad` keeps the rank's own values. A reduction begun during
backward is only a guess that they are final, and a wrong guess costs a second one.

Where the bucket has an input apart from its output, the gradient itself moves there. That frees its
memory for the next layer's gradient, which saves more in page faults than the copy costs.
"""

import weakref
from typing import Any

import torch

from kungfu.torch._watching import (
    Lodger,
    can_watch,
    has_aliases,
    is_unwritten,
    mark,
    move_in,
    move_out,
    undisturbed,
)


def gradient_dtype(parameter: Any) -> Any:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


class Slot:
    def __init__(self, parameter: Any, source: Any, result: Any, predivide: float) -> None:
        self.parameter, self.passes, self.expected_passes = parameter, 0, 1
        self.stream: Any = None  # on which a GPU gradient was staged
        self._source, self._result, self._predivide = source, result, predivide
        # The tensor that was last given our memory. The script may have kept it.
        self._guest: weakref.ref[Any] | None = None
        self._can_watch = can_watch()
        # A gradient that the script also reaches through another tensor must stay where it is.
        is_pinned = self._can_watch and has_aliases(parameter.grad)
        self._pinned = weakref.ref(parameter.grad) if is_pinned else None
        self.forget()

    def forget(self) -> None:
        self._is_staged, self._version = False, 0
        self._staged: Any = None

    def can_stage_early(self) -> bool:
        with undisturbed():
            return self.parameter.grad is not None and self._is_movable(self.parameter.grad)

    def stage(self) -> None:
        grad, source = self.parameter.grad, self._source
        with undisturbed(), torch.no_grad():
            is_movable = grad is not None and self._is_movable(grad)
            if source is self._result or not (is_movable and self._is_guest(grad)):
                self.vacate()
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
                if source is self._result:
                    mark(grad)
                else:
                    self._lend(grad, source, Lodger)
                self._is_staged, self._staged, self._version = True, grad, grad._version

    def is_current(self) -> bool:
        """Whether what was staged is known to be the parameter's gradient still."""
        grad = self.parameter.grad
        if not self._is_staged or grad is not self._staged:
            return False
        with undisturbed():
            return grad is None or (grad._version == self._version and is_unwritten(grad))

    def deliver(self) -> None:
        parameter, result = self.parameter, self._result
        grad, dtype = parameter.grad, gradient_dtype(parameter)
        with undisturbed():
            if grad is None or grad.is_sparse or grad.requires_grad or grad.is_inference():
                self.vacate()
                parameter.grad = grad = result.to(dtype).data
                self._guest = weakref.ref(grad) if result.dtype == dtype else None
            elif result.dtype == dtype and self._is_movable(grad):
                self._lend(grad, result, torch.Tensor)
            else:
                grad.copy_(result)
        if self._predivide != 1:
            grad.mul_(self._predivide)

    def vacate(self) -> None:
        guest, self._guest = self._guest and self._guest(), None
        if guest is not None:
            move_out(guest, marked=self._can_watch)

    def _is_guest(self, grad: Any) -> bool:
        return grad is not None and self._guest is not None and self._guest() is grad

    def _lend(self, grad: Any, memory: Any, kind: type) -> None:
        move_in(grad, memory, kind)
        self._guest = weakref.ref(grad)

    def _is_movable(self, grad: Any) -> bool:
        """False for a part of a larger tensor, through which the script may read and write it."""
        if not self._can_watch or grad.is_sparse or grad.requires_grad or grad.is_inference():
            return False
        if (grad.shape, grad.device) != (self._source.shape, self._source.device):
            return False
        if grad.dtype != self._source.dtype and self._source is not self._result:
            return False
        if self._is_guest(grad):
            return True
        if type(grad) is not torch.Tensor or (self._pinned and self._pinned() is grad):
            return False
        storage = grad.untyped_storage()
        # Memory that NumPy shares is not resizable.
        return bool(grad._base is None and storage.nbytes() == grad.nbytes and storage.resizable())
