"""A run of gradients that is reduced in one call.

A bucket holds copies. Until the optimizer synchronizes, `.grad` stays the rank's own gradient, so a
reduction begun during backward is only a guess that it is final. Whatever the script then does to
`.grad` cannot race with the reduction, and a wrong guess costs a second one.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from kungfu import Handle, empty
from kungfu.torch._ledger import Ledger

_ALIGNMENT_BYTES = 64


def gradient_dtype(parameter: Any) -> Any:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def wire_dtype(parameter: Any, compression: Any) -> Any:
    dtype = gradient_dtype(parameter)
    is_wider = compression and dtype.is_floating_point and dtype.itemsize > compression.itemsize
    return compression if is_wider else dtype


class Slot:
    """One parameter's place in a bucket."""

    def __init__(self, bucket: "Bucket", parameter: Any, view: Any) -> None:
        self.bucket, self.parameter, self.view = bucket, parameter, view
        self.passes, self.expected_passes = 0, 1
        self.forget()

    def forget(self) -> None:
        self._is_staged = self._is_watched = False
        self._source: Any = None
        self._version = 0

    def stage(self) -> None:
        parameter, view, bucket = self.parameter, self.view, self.bucket
        grad = parameter.grad
        if grad is None or grad.shape != view.shape:
            view.zero_()
        elif grad.is_sparse:
            view.zero_().add_((grad.detach() / bucket.predivide).to(view))
        else:
            is_in_place = grad.data_ptr() == view.data_ptr()
            if is_in_place:
                # Last step's result, which the script kept and backward has added to.
                parameter.grad = grad = grad.detach().clone()
            if bucket.predivide != 1:
                torch.div(grad.detach(), bucket.predivide, out=view)
            elif not is_in_place:
                view.copy_(grad.detach())
        if view.is_cuda:
            bucket.streams.add(torch.cuda.current_stream(view.device))
        self._is_staged, self._source = True, grad
        if grad is not None:
            self._version, self._is_watched = grad._version, _watch_for_writes(grad)

    def is_current(self) -> bool:
        """Whether what was staged is still the parameter's gradient."""
        grad = self.parameter.grad
        if not self._is_staged or grad is not self._source:
            return False
        if grad is None:
            return True
        is_written = self._is_watched and not torch._C._is_cow_tensor(grad)
        return grad._version == self._version and not is_written

    def deliver(self) -> None:
        parameter, view, factor = self.parameter, self.view, self.bucket.predivide
        dtype, own = gradient_dtype(parameter), parameter.grad
        if view.dtype == dtype:
            result = view
        elif own is not None and not (own.is_sparse or own.requires_grad):
            result = own.copy_(view)
        else:
            result = view.to(dtype)
        parameter.grad = result if factor == 1 else result.mul_(factor)


def _watch_for_writes(tensor: Any) -> bool:
    """Marks the memory copy-on-write, which the first write undoes without copying.

    The version counter alone misses writes through `.data`, through NumPy and by GradScaler.
    """
    if tensor.is_sparse:
        return False
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # Torch does not own the memory.
        return False
    return True


class Bucket:
    def __init__(self, name: str, parameters: list[Any], dtype: Any, predivide: float) -> None:
        self.name, self.predivide = name, predivide
        self.handle: Handle[Any] | None = None
        self.streams: set[Any] = set()
        step = _ALIGNMENT_BYTES // dtype.itemsize
        lengths = [-(-parameter.numel() // step) * step for parameter in parameters]
        device = parameters[0].device
        if device.type == "cpu":
            self._flat = empty(sum(lengths), dtype).zero_()
        else:
            self._flat = torch.zeros(sum(lengths), dtype=dtype, device=device)
        self.slots = []
        for parameter, part in zip(parameters, self._flat.split(lengths), strict=True):
            # Fused optimizers need a gradient laid out as its parameter is.
            strides = torch.empty_like(parameter, device="meta").stride()
            self.slots.append(Slot(self, parameter, part.as_strided(parameter.shape, strides).data))
        self.unready = len(self.slots)

    def is_current(self) -> bool:
        return all(slot.is_current() for slot in self.slots)

    def launch(self, ledger: Ledger, op: str) -> None:
        for slot in self.slots:
            if not slot.is_current():
                slot.stage()
        while self.streams:
            torch.cuda.current_stream(self._flat.device).wait_stream(self.streams.pop())
        flat = self._flat
        self.handle = ledger.start(
            "all_reduce", flat, op=op, out=flat, name=self.name, tag="bucket"
        )

    def finish(self) -> None:
        if self.handle is not None:
            self.handle.wait()
        self.handle = None
        self.forget()

    def forget(self) -> None:
        for slot in self.slots:
            slot.forget()

    def count_passes_afresh(self) -> None:
        self.unready = len(self.slots)
        for slot in self.slots:
            slot.passes = 0


def partition(parameters: Iterable[Any], compression: Any, limit: int) -> Iterator[list[Any]]:
    """Runs of one device and dtype, each of which ends once it holds `limit` bytes."""
    filling: dict[tuple[Any, Any], tuple[list[Any], int]] = {}
    for parameter in parameters:
        dtype = wire_dtype(parameter, compression)
        run, filled = filling.pop((parameter.device, dtype), ([], 0))
        run.append(parameter)
        filled += parameter.numel() * dtype.itemsize
        if filled >= limit:
            yield run
        else:
            filling[parameter.device, dtype] = run, filled
    yield from (run for run, _ in filling.values())
