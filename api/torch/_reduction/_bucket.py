"""Buckets: gradients that lie side by side in memory, and are reduced in one call."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

import kungfu as kf
from kungfu._frameworks._torch_private import can_watch, unwatched
from kungfu.torch._calls._tracker import CallTracker
from kungfu.torch._reduction._slot import GradientSlot, gradient_dtype

_ALIGNMENT_BYTES = 64


def wire_dtype(parameter: Any, compression: Any) -> Any:
    dtype = gradient_dtype(parameter)
    is_wider = compression and dtype.is_floating_point and dtype.itemsize > compression.itemsize
    return compression if is_wider else dtype


class Bucket:
    """The flat input and output of one all-reduce, with a slot for each parameter."""

    def __init__(self, name: str, parameters: list[Any], dtype: Any, predivide: float) -> None:
        self.name = name
        self.handle: kf.Handle[Any] | None = None
        self.slots = [GradientSlot(parameter, predivide) for parameter in parameters]
        self.unstaged = len(self.slots)
        self._dtype, self._device = dtype, parameters[0].device
        is_exact = predivide == 1 and all(gradient_dtype(p) == dtype for p in parameters)
        self._allocate(lends=is_exact and self._device.type == "cpu" and can_watch())

    def _allocate(self, *, lends: bool) -> None:
        """Gets new memory. To lend it to the gradients, it needs an output apart from its input."""
        step = _ALIGNMENT_BYTES // self._dtype.itemsize
        lengths = [-(-slot.parameter.numel() // step) * step for slot in self.slots]
        if self._device.type == "cpu":
            self._input = kf.empty(sum(lengths), self._dtype).zero_()
        else:
            self._input = torch.zeros(sum(lengths), dtype=self._dtype, device=self._device)
        self._output = kf.empty(sum(lengths), self._dtype) if lends else self._input
        parts = self._input.split(lengths), self._output.split(lengths)
        with unwatched():
            for slot, source, result in zip(self.slots, *parts, strict=True):
                slot.place(source, result if lends else None)

    def stage_early(self, slot: GradientSlot) -> bool:
        """Stages a gradient during backward. False if a later change to it could go unnoticed."""
        with unwatched():
            if is_movable := slot.is_movable():
                self._reallocate_if_kept([slot])
                slot.stage(is_movable)
        return is_movable

    def _reallocate_if_kept(self, slots: list[GradientSlot]) -> bool:
        # It stops lending, or keeping one small gradient of every step would keep as many buckets.
        if is_kept := any(map(GradientSlot.is_memory_kept, slots)):
            self._allocate(lends=False)
        return is_kept

    def deliver(self, slots: list[GradientSlot]) -> None:
        with unwatched():
            for slot in self.slots:
                slot.expected_passes = slot.passes or slot.expected_passes
            for slot in slots:
                slot.deliver()

    def is_finite(self) -> bool:
        real = torch.view_as_real(self._output) if self._dtype.is_complex else self._output
        return not real.numel() or all(map(torch.isfinite, real.aminmax()))

    def is_current(self) -> bool:
        with unwatched():
            return all(map(GradientSlot.is_current, self.slots))

    def launch(self, tracker: CallTracker, op: str) -> None:
        with unwatched(), torch.no_grad():
            stale = [slot for slot in self.slots if not slot.is_current()]
            for slot in self.slots if self._reallocate_if_kept(stale) else stale:
                slot.stage(slot.is_movable())
        for stream in {slot.stream for slot in self.slots} - {None}:
            torch.cuda.current_stream(self._input.device).wait_stream(stream)
        self.handle = tracker.start(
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

    def reset_passes(self) -> None:
        self.unstaged = len(self.slots)
        for slot in self.slots:
            slot.passes = 0


def partition(parameters: Iterable[Any], compression: Any, limit: int) -> Iterator[list[Any]]:
    """Splits parameters into buckets of one device and dtype, each full at `limit` bytes."""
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
