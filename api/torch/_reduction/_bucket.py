"""Buckets: gradients that lie side by side in memory, and are reduced in one call."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

import kungfu as kf
from kungfu._core import ErrorFeedback, current_world, session_of
from kungfu._frameworks._torch_private import can_watch, unwatched
from kungfu.native import lib
from kungfu.torch._calls._tracker import CallTracker
from kungfu.torch._reduction._slot import GradientSlot, gradient_dtype

_ALIGNMENT_BYTES = 64


class ReductionOptions(NamedTuple):
    op: str
    compression: Any = None  # a dtype
    compressor: Any = None  # an object with compress and decompress
    predivide: float = 1.0
    sparse_as_dense: bool = False
    bucket_bytes: int = 1
    is_int8: bool = False


def _wire_dtype(parameter: Any, compression: Any) -> Any:
    dtype = gradient_dtype(parameter)
    is_wider = compression and dtype.is_floating_point and dtype.itemsize > compression.itemsize
    return compression if is_wider else dtype


class Bucket:
    """The flat input and output of one all-reduce, with a slot for each parameter."""

    def __init__(
        self, tracker: CallTracker, name: str, parameters: list[Any], options: ReductionOptions
    ) -> None:
        self._tracker, self._name, self._op = tracker, name, options.op
        self.handle: kf.Handle[Any] | None = None
        self.slots = [GradientSlot(parameter, options.predivide) for parameter in parameters]
        self._unstaged, self._device = len(self.slots), parameters[0].device
        self._dtype = dtype = _wire_dtype(parameters[0], options.compression)
        self.feedback = ErrorFeedback() if options.is_int8 and dtype.is_floating_point else None
        is_exact = options.predivide == 1 and all(gradient_dtype(p) == dtype for p in parameters)
        self._allocate(lends=is_exact and self._device.type == "cpu" and can_watch())

    def _allocate(self, *, lends: bool) -> None:
        """Gets new memory. To lend it to the gradients, it needs an output apart from its input."""
        # In int8, a small gradient must not share a block, and so its scale, with a large one.
        step = lib.KF_INT8_BLOCK if self.feedback else _ALIGNMENT_BYTES // self._dtype.itemsize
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

    def note_pass(self, slot: GradientSlot, passes_per_step: int | None) -> None:
        """Stages a gradient after its last backward pass, and launches once all are staged."""
        slot.passes += 1
        slot.forget()
        if slot.passes != (passes_per_step or slot.expected_passes) or self.handle is not None:
            return
        with unwatched():
            if not slot.is_movable():  # A later change to it could go unnoticed.
                return
            self._reallocate_if_kept([slot])
            slot.stage(is_movable=True)
        self._unstaged -= 1
        world = current_world()
        if not self._unstaged and world and session_of(self._tracker.group) is session_of(world):
            self.launch()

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

    def launch(self) -> None:
        with unwatched(), torch.no_grad():
            stale = [slot for slot in self.slots if not slot.is_current()]
            for slot in self.slots if self._reallocate_if_kept(stale) else stale:
                slot.stage(slot.is_movable())
        for stream in {slot.stream for slot in self.slots} - {None}:
            torch.cuda.current_stream(self._input.device).wait_stream(stream)
        options: Any = {"op": self._op, "out": self._output, "compression": self.feedback}
        self.handle = self._tracker.start(
            "all_reduce", self._input, name=self._name, tag="bucket", **options
        )

    def finish(self) -> None:
        if self.handle is not None:
            self.handle.wait()
        self.handle = None
        self.forget()

    def discard(self) -> None:
        """As `finish`, for a result that will not be used."""
        was_launched = self.handle is not None
        self.finish()
        if was_launched and self.feedback:
            self.feedback.undo()

    def forget(self) -> None:
        for slot in self.slots:
            slot.forget()

    def reset_passes(self) -> None:
        self._unstaged = len(self.slots)
        for slot in self.slots:
            slot.passes = 0


def partition(parameters: Iterable[Any], options: ReductionOptions) -> Iterator[list[Any]]:
    """Splits parameters into buckets of one device and dtype, each full at `bucket_bytes`."""
    filling: dict[tuple[Any, Any], tuple[list[Any], int]] = {}
    for parameter in parameters:
        dtype = _wire_dtype(parameter, options.compression)
        run, filled = filling.pop((parameter.device, dtype), ([], 0))
        run.append(parameter)
        filled += parameter.numel() * dtype.itemsize
        if filled >= options.bucket_bytes:
            yield run
        else:
            filling[parameter.device, dtype] = run, filled
    yield from (run for run, _ in filling.values())
