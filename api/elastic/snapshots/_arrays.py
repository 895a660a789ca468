"""The arrays and tensors of a snapshot, which lie side by side in one block of bytes."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kungfu._frameworks._checksums import bytes_of
from kungfu._frameworks._torch_tensors import constant, is_dense, refuse_subclass
from kungfu.collective.arrays import from_numpy, from_torch, to_numpy
from kungfu.elastic.snapshots._memory import Location, View, is_contiguous, locate

_ALIGNMENT_BYTES = 64


class Spec(NamedTuple):
    """What it takes to make an array anew. Part of the checkpoint format."""

    kind: str  # "numpy", "tensor" or "parameter"
    dtype: str
    shape: tuple[int, ...]
    itemsize: int
    device: str = "cpu"
    requires_grad: bool = False
    strides: tuple[int, ...] | None = None  # of a tensor that is not contiguous
    view: View | None = None  # of another array, which holds its elements

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def room(self) -> int:
        return 0 if self.view else -(-self.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES

    @property
    def elements(self) -> tuple[bool, str, tuple[int, ...]]:
        """Equal for arrays of which one can take the other's values."""
        return self.kind == "numpy", self.dtype, self.shape


def spec_of(x: Any) -> Spec | None:
    """None for anything but a block of plain elements."""
    kind = type(x)
    if kind is np.ndarray or kind is np.memmap:
        if x.dtype.hasobject or not x.itemsize:
            return None
        return Spec("numpy", from_numpy(x.dtype).name, x.shape, x.itemsize)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(x, torch.Tensor):
        return None
    refuse_subclass(x, "one of its tensors")
    if not is_dense(x):
        return None
    return Spec(
        "parameter" if kind is torch.nn.Parameter else "tensor",
        str(x.dtype).removeprefix("torch."),
        tuple(x.shape),
        x.element_size(),
        "cpu" if x.is_cpu else x.device.type,
        x.requires_grad,
        # Fused optimizers need their state laid out as its parameter is.
        None if x.is_contiguous() else torch.empty_like(x, device="meta").stride(),
    )


def read_specs(entries: list[list[Any]]) -> list[Spec]:
    """Those of a header. Whatever they say, no array made from them lies outside its memory."""
    rows: list[Any] = [[tuple(x) if type(x) is list else x for x in entry] for entry in entries]
    specs = [Spec(*row) for row in rows]
    for spec in specs:
        dtype = (
            from_numpy(to_numpy(spec.dtype))
            if spec.kind == "numpy"
            else from_torch(constant(spec.dtype))
        )
        numbers = (*spec.shape, *(spec.strides or ()), *(spec.view or ()), spec.itemsize)
        if not (
            all(type(number) is int for number in numbers)
            and 0 < spec.itemsize == dtype.itemsize
            and min(spec.shape, default=0) >= 0
            and _has_dense_strides(spec)
            and (spec.view is None or _lies_in(spec, specs[spec.view[0]]))
        ):
            raise ValueError(f"no array can be {str(spec)[:200]}")
    return specs


def _has_dense_strides(spec: Spec) -> bool:
    expected = 1
    for stride, length in sorted(
        zip(spec.strides, spec.shape, strict=True) if spec.strides else ()
    ):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


def _lies_in(spec: Spec, base: Spec) -> bool:
    assert spec.view is not None
    if base.view is not None or spec.view[0] < 0:
        return False
    if len(spec.view) == 1:
        return spec.elements == base.elements
    _, offset, *strides = spec.view
    start, end = Location("", offset, spec.shape, (*strides,), spec.itemsize, "", True).bounds()
    return 0 <= start < end <= base.nbytes


class Block:
    """Room for some arrays. It is kept from one snapshot to the next but one."""

    def __init__(self) -> None:
        self.specs: list[Spec] = []
        self._memory: NDArray[np.uint8] = np.empty(0, np.uint8)
        self.data = self._memory
        self._stored: dict[int, Any] = {}  # all but the views

    def lay_out(self, specs: list[Spec]) -> None:
        if specs == self.specs:
            return
        self.specs, self._stored = [], {}
        size, start = sum(spec.room for spec in specs), 0
        if not size <= self._memory.size <= 2 * size:
            self._memory = np.zeros(size, np.uint8)
        self.data = self._memory[:size]
        for index, spec in enumerate(specs):
            if spec.view is None:
                self._stored[index] = _typed(self.data[start : start + spec.nbytes], spec)
            start += spec.room
        self.specs = specs

    def fill(self, arrays: list[Any]) -> None:
        for index, stored in self._stored.items():
            if type(stored) is np.ndarray:
                np.copyto(stored, arrays[index])
            else:
                stored.copy_(arrays[index].detach())

    def values(self, index: int) -> Any:
        """The block's own memory, which must not be kept."""
        if (view := self.specs[index].view) is None:
            return self._stored[index]
        return view_of(self._stored[view[0]], self.specs[index])

    def pour(self, index: int, target: Any) -> Any:
        """Returns `target` with the values of an array, or a new one if they do not fit in it."""
        spec, values = self.specs[index], self.values(index)
        fits = can_hold(target, spec)
        if spec.kind == "numpy":
            if not fits:
                return values.copy()
            np.copyto(target, values)
            return target
        torch = sys.modules["torch"]
        if not fits:
            target = _new_tensor(torch, spec, values.dtype)
        with torch.inference_mode(target.is_inference()):
            target.detach().copy_(values.detach())
        return target

    def equals(self, index: int, other: Any) -> bool:
        """Bit for bit."""
        if (own := spec_of(other)) is None or own.elements != self.specs[index].elements:
            return False
        data = bytes_of(other if own.kind == "numpy" else other.cpu())
        return bool((bytes_of(self.values(index)) == data).all())


def can_hold(target: Any, spec: Spec) -> bool:
    if (own := spec_of(target)) is None or own.elements != spec.elements:
        return False
    if own.kind == "numpy" and not target.flags.writeable:
        return False
    strides = target.strides if own.kind == "numpy" else target.stride()
    return not spec.nbytes or all(s or n < 2 for s, n in zip(strides, spec.shape, strict=True))


def view_of(base: Any, spec: Spec) -> Any:
    """Shares the memory of `base` as `spec` says. None if that is laid out otherwise."""
    if spec.view is None or len(spec.view) == 1:
        view = base.view() if spec.kind == "numpy" else base.detach()
    elif not (is_contiguous(base) and locate(base).is_plain):
        return None
    else:
        data, (_, offset, *strides) = bytes_of(base), spec.view
        if spec.kind == "numpy":
            return np.ndarray(spec.shape, to_numpy(spec.dtype), np.asarray(data), offset, strides)
        size = spec.itemsize
        data = sys.modules["torch"].as_tensor(data[offset:])
        elements = data[: len(data) // size * size].view(constant(spec.dtype))
        view = elements.as_strided(spec.shape, [stride // size for stride in strides]).detach()
    return view if spec.kind == "numpy" else _finish_tensor(view, spec)


def _typed(data: NDArray[np.uint8], spec: Spec) -> Any:
    if spec.kind == "numpy":
        return np.ndarray(spec.shape, to_numpy(spec.dtype), data)
    import torch

    # A view made in inference mode could not be written outside it.
    with torch.inference_mode(False):
        if not data.size:
            return torch.empty(spec.shape, dtype=constant(spec.dtype), device="cpu")
        return torch.frombuffer(data.data, dtype=constant(spec.dtype)).view(spec.shape)


def _new_tensor(torch: Any, spec: Spec, dtype: Any) -> Any:
    device = "cuda" if spec.device == "cuda" and torch.cuda.is_available() else "cpu"
    if spec.strides is None:
        tensor = torch.empty(spec.shape, dtype=dtype, device=device)
    else:
        tensor = torch.empty_strided(spec.shape, spec.strides, dtype=dtype, device=device)
    return _finish_tensor(tensor, spec)


def _finish_tensor(tensor: Any, spec: Spec) -> Any:
    if spec.kind == "parameter":
        return sys.modules["torch"].nn.Parameter(tensor, spec.requires_grad)
    return tensor.requires_grad_(spec.requires_grad)
