"""A run of gradients that is reduced in one call."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from kungfu import Handle, empty
from kungfu.torch._calls._tracker import Ledger
from kungfu.torch._checks._watched_tensors import can_watch, undisturbed
from kungfu.torch._reduction._slot import Slot, gradient_dtype

_ALIGNMENT_BYTES = 64


def wire_dtype(parameter: Any, compression: Any) -> Any:
    dtype = gradient_dtype(parameter)
    is_wider = compression and dtype.is_floating_point and dtype.itemsize > compression.itemsize
    return compression if is_wider else dtype


class Bucket:
    def __init__(self, name: str, parameters: list[Any], dtype: Any, predivide: float) -> None:
        self.name = name
        self.handle: Handle[Any] | None = None
        self.slots = [Slot(parameter, predivide) for parameter in parameters]
        self.unready = len(self.slots)
        self._dtype, self._device = dtype, parameters[0].device
        is_exact = predivide == 1 and all(gradient_dtype(p) == dtype for p in parameters)
        self._allocate(lends=is_exact and self._device.type == "cpu" and can_watch())

    def _allocate(self, *, lends: bool) -> None:
        """A bucket that lends its memory to the gradients has an output apart from its input."""
        step = _ALIGNMENT_BYTES // self._dtype.itemsize
        lengths = [-(-slot.parameter.numel() // step) * step for slot in self.slots]
        if self._device.type == "cpu":
            self._input = empty(sum(lengths), self._dtype).zero_()
        else:
            self._input = torch.zeros(sum(lengths), dtype=self._dtype, device=self._device)
        self._output = empty(sum(lengths), self._dtype) if lends else self._input
        parts = self._input.split(lengths), self._output.split(lengths)
        with undisturbed():
            for slot, source, result in zip(self.slots, *parts, strict=True):
                slot.place(source, result if lends else None)

    def stage_early(self, slot: Slot) -> bool:
        """False if a later change to the gradient could go unnoticed."""
        with undisturbed():
            if is_movable := slot.is_movable():
                self._leave_kept_memory([slot])
                slot.stage(is_movable)
        return is_movable

    def _leave_kept_memory(self, slots: list[Slot]) -> bool:
        # For good, or keeping one small gradient of every step would keep as many buckets.
        if is_kept := any(map(Slot.is_memory_kept, slots)):
            self._allocate(lends=False)
        return is_kept

    def deliver(self, slots: list[Slot]) -> None:
        with undisturbed():
            for slot in self.slots:
                slot.expected_passes = slot.passes or slot.expected_passes
            for slot in slots:
                slot.deliver()

    def is_finite(self) -> bool:
        real = torch.view_as_real(self._output) if self._dtype.is_complex else self._output
        return not real.numel() or all(map(torch.isfinite, real.aminmax()))

    def is_current(self) -> bool:
        with undisturbed():
            return all(map(Slot.is_current, self.slots))

    def launch(self, ledger: Ledger, op: str) -> None:
        with undisturbed(), torch.no_grad():
            stale = [slot for slot in self.slots if not slot.is_current()]
            for slot in self.slots if self._leave_kept_memory(stale) else stale:
                slot.stage(slot.is_movable())
        for stream in {slot.stream for slot in self.slots} - {None}:
            torch.cuda.current_stream(self._input.device).wait_stream(stream)
        self.handle = ledger.start(
            "all_reduce", self._input, op=op, out=self._output, name=self.name, tag="bucket"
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
