"""A run of gradients that is reduced in one call."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from kungfu import Handle, empty
from kungfu.torch._ledger import Ledger
from kungfu.torch._slot import Slot, gradient_dtype

_ALIGNMENT_BYTES = 64


def wire_dtype(parameter: Any, compression: Any) -> Any:
    dtype = gradient_dtype(parameter)
    is_wider = compression and dtype.is_floating_point and dtype.itemsize > compression.itemsize
    return compression if is_wider else dtype


class Bucket:
    def __init__(self, name: str, parameters: list[Any], dtype: Any, predivide: float) -> None:
        self.name = name
        self.handle: Handle[Any] | None = None
        step = _ALIGNMENT_BYTES // dtype.itemsize
        lengths = [-(-parameter.numel() // step) * step for parameter in parameters]
        device = parameters[0].device
        if device.type == "cpu":
            self._input = self._output = empty(sum(lengths), dtype).zero_()
            if predivide == 1 and all(gradient_dtype(p) == dtype for p in parameters):
                self._output = empty(sum(lengths), dtype)
        else:
            self._input = self._output = torch.zeros(sum(lengths), dtype=dtype, device=device)
        self.slots = []
        parts = self._input.split(lengths), self._output.split(lengths)
        for parameter, source, result in zip(parameters, *parts, strict=True):
            # Fused optimizers need a gradient laid out as its parameter is.
            layout = parameter.shape, torch.empty_like(parameter, device="meta").stride()
            source = source.as_strided(*layout).data
            result = source if self._output is self._input else result.as_strided(*layout).data
            self.slots.append(Slot(parameter, source, result, predivide))
        self.unready = len(self.slots)

    def is_current(self) -> bool:
        return all(slot.is_current() for slot in self.slots)

    def launch(self, ledger: Ledger, op: str) -> None:
        for slot in self.slots:
            if not slot.is_current():
                slot.stage()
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
