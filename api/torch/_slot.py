"""One parameter's place in a bucket, and the moving of its gradient in and out.

Until the optimizer synchronizes, `.grad` keeps the rank's own values. A reduction begun during
backward is only a guess that they are final, and a wrong guess costs a second one.

Where the bucket has an input apart from its output, the gradient itself moves there. That frees its
memory for the next layer's gradient, which saves more in page faults than the copy costs. Each loan
of memory has a storage of its own, which lives for as long as any view of the gradient does.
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
    watch_of,
)


def gradient_dtype(parameter: Any) -> Any:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


class Slot:
    def __init__(self, parameter: Any, predivide: float) -> None:
        self.parameter, self.passes, self.expected_passes = parameter, 0, 1
        self.stream: Any = None  # on which a GPU gradient was staged
        self._predivide, self._can_watch = predivide, can_watch()
        # Fused optimizers need a gradient laid out as its parameter is.
        self._layout = parameter.shape, torch.empty_like(parameter, device="meta").stride()
        # The tensor that was last given our memory, and its storage. The script may keep either.
        self._loan: tuple[weakref.ref[Any], weakref.ref[Any]] | None = None

    def place(self, source: Any, result: Any | None) -> None:
        """Takes its flat parts of the bucket. With no `result`, it is reduced where it lies."""
        self.vacate()
        self.forget()
        self._source = self._result = source.as_strided(*self._layout).data
        self._buffers: list[Any] = []
        if result is not None and self.parameter.numel():
            self._result = result.as_strided(*self._layout).data
            self._buffers = [part.view(torch.uint8).numpy() for part in (source, result)]

    def forget(self) -> None:
        self._is_staged, self._version = False, 0
        self._staged: Any = None

    def can_stage_early(self) -> bool:
        with undisturbed():
            return self.parameter.grad is not None and self._is_movable(self.parameter.grad)

    def is_memory_kept(self) -> bool:
        """Whether the script uses our memory through a tensor that cannot be moved out of it."""
        if self._loan is None or self._loan[1]() is None:
            return False
        return (guest := self._guest()) is None or has_aliases(guest, self.parameter)

    def stage(self) -> None:
        grad, source = self.parameter.grad, self._source
        with undisturbed(), torch.no_grad():
            is_movable = grad is not None and self._is_movable(grad)
            is_guest = is_movable and self._guest() is grad
            if not is_guest:
                self.vacate()
            if grad is None or grad.shape != source.shape:
                source.zero_()
            elif grad.is_sparse:
                source.zero_().add_((grad / self._predivide).to(source))
            elif self._predivide != 1:
                torch.div(grad, self._predivide, out=source)
            elif not (is_guest and type(grad) is Lodger):
                source.copy_(grad)
            if source.is_cuda:
                self.stream = torch.cuda.current_stream(source.device)
            self.forget()
            if grad is None:
                self._is_staged = True
            elif is_movable:
                if self._buffers:
                    self._lend(grad, self._buffers[0], Lodger)
                else:
                    mark(grad)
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
                parameter.grad = grad = torch.empty_like(result, dtype=dtype)
            if self._buffers and self._is_movable(grad):
                self._lend(grad, self._buffers[1], torch.Tensor)
            else:
                grad.copy_(result)
        if self._predivide != 1:
            grad.mul_(self._predivide)

    def vacate(self) -> None:
        """A gradient that has aliases stays with them, in memory that must not be used again."""
        if (guest := self._guest()) is not None and not has_aliases(guest, self.parameter):
            move_out(guest)
        self._loan = None

    def _guest(self) -> Any:
        if self._loan is None or (tensor := self._loan[0]()) is None:
            return None
        with undisturbed():
            return tensor if tensor.untyped_storage() is self._loan[1]() else None

    def _lend(self, grad: Any, buffer: Any, kind: type) -> None:
        memory = torch.frombuffer(buffer, dtype=self._source.dtype).as_strided(*self._layout)
        self._loan = weakref.ref(grad), weakref.ref(memory.untyped_storage())
        move_in(grad, memory, kind)

    def _is_movable(self, grad: Any) -> bool:
        """False for one that the script may also read and write through another tensor."""
        if not self._can_watch or grad.is_sparse or grad.requires_grad or grad.is_inference():
            return False
        if (grad.shape, grad.device) != (self._source.shape, self._source.device):
            return False
        if grad.dtype != self._source.dtype and self._buffers:
            return False
        # The watch has looked for aliases already, before autograd added its own.
        if not watch_of(grad):
            if type(grad) not in (torch.Tensor, Lodger) or has_aliases(grad, self.parameter):
                return False
        storage = grad.untyped_storage()
        if self._loan is not None and storage is self._loan[1]():
            return True
        # Memory that NumPy shares is not resizable.
        return bool(grad._base is None and storage.nbytes() == grad.nbytes and storage.resizable())
