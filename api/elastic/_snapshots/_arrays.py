"""The arrays and tensors of a snapshot, which lie side by side in one buffer.

A file holds that buffer as it is. Each array that is not a view is in C order and the writer's byte
order, padded to a multiple of ALIGNMENT_BYTES.
"""

import math
from collections.abc import Container
from concurrent.futures import Future
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kungfu._frameworks import _torch_tensors
from kungfu._frameworks._checksums import bytes_of
from kungfu._frameworks._torch_tensors import constant
from kungfu.elastic._snapshots._memory import MemoryLocation, ViewSpec, is_contiguous, locate
from kungfu.transport.arrays import from_numpy, from_torch, to_numpy

ALIGNMENT_BYTES = 64


class ArraySpec(NamedTuple):
    """All about an array but its elements. A checkpoint holds it as a list, in this order."""

    kind: str  # "numpy", "tensor" or "parameter"
    dtype: str  # the name of its `DataType`
    shape: tuple[int, ...]
    itemsize: int
    device: str = "cpu"
    requires_grad: bool = False
    strides: tuple[int, ...] | None = None  # in elements, of a tensor that is not contiguous
    view: ViewSpec | None = None  # of another array, which holds its elements

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def stored_bytes(self) -> int:
        return 0 if self.view else -(-self.nbytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES

    def matches(self, other: "ArraySpec | None") -> bool:
        """Whether one of the two arrays could take the other's values."""
        if other is None or (self.kind == "numpy") != (other.kind == "numpy"):
            return False
        return (self.dtype, self.shape) == (other.dtype, other.shape)


def spec_of(x: Any) -> ArraySpec | None:
    """The spec of a plain NumPy array or a dense tensor. None for anything else."""
    kind = type(x)
    if kind is np.ndarray or kind is np.memmap:
        if x.dtype.hasobject or not x.itemsize:
            return None
        return ArraySpec("numpy", from_numpy(x.dtype).name, x.shape, x.itemsize)
    if not _torch_tensors.is_tensor(x):
        return None
    _torch_tensors.refuse_subclass(x, "one of its tensors")
    if not _torch_tensors.is_dense(x):
        return None
    dtype = from_torch(x.dtype)
    return ArraySpec(
        "parameter" if kind.__name__ == "Parameter" else "tensor",
        dtype.name,
        tuple(x.shape),
        dtype.itemsize,
        "cpu" if x.is_cpu else x.device.type,
        x.requires_grad,
        None if x.is_contiguous() else _torch_tensors.dense_strides(x),
    )


def read_specs(entries: list[list[Any]]) -> list[ArraySpec]:
    """Checks the specs in a header, so that no array made from them lies outside its memory."""
    rows: list[Any] = [[tuple(x) if type(x) is list else x for x in entry] for entry in entries]
    specs = [ArraySpec(*row) for row in rows]
    for spec in specs:
        is_numpy = spec.kind == "numpy"
        dtype = from_numpy(to_numpy(spec.dtype)) if is_numpy else from_torch(constant(spec.dtype))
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


def _has_dense_strides(spec: ArraySpec) -> bool:
    expected = 1
    axes = zip(spec.strides, spec.shape, strict=True) if spec.strides else ()
    for stride, length in sorted(axes):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


def _lies_in(spec: ArraySpec, base: ArraySpec) -> bool:
    assert spec.view is not None
    if base.view is not None or spec.view[0] < 0:
        return False
    if len(spec.view) == 1:
        return spec.matches(base)
    _, offset, *strides = spec.view
    location = MemoryLocation("", offset, spec.shape, (*strides,), spec.itemsize, "", True)
    start, end = location.bounds()
    return 0 <= start < end <= base.nbytes


class ArrayBuffer:
    """Host memory for copies of some arrays. It is reused while their total size stays similar."""

    def __init__(self) -> None:
        self.specs: list[ArraySpec] = []
        self.starts = [0]  # of each array in `data`, and then the end
        self._memory: NDArray[np.uint8] = np.empty(0, np.uint8)
        self.data = self._memory
        self._stored: dict[int, Any] = {}  # all but the views
        self._is_mapped = False  # from a file, which may be deleted
        # A checkpoint's write. If the next copy comes before it has ended, that gets other memory.
        self.reader: Future[None] | None = None

    def lay_out(self, specs: list[ArraySpec], memory: NDArray[np.uint8] | None = None) -> None:
        """Makes room for these arrays in `data`, or finds them in the mapping `memory`."""
        is_in_use = self._is_mapped or (self.reader is not None and not self.reader.done())
        if specs == self.specs and not is_in_use:
            return
        starts = [0, *accumulate(spec.stored_bytes for spec in specs)]
        self._is_mapped = memory is not None
        if memory is None:
            fits = starts[-1] <= self._memory.size <= 2 * starts[-1] and not is_in_use
            memory = self._memory if fits else np.zeros(starts[-1], np.uint8)
        data = memory[: starts[-1]]
        stored = {
            index: _array_over(data[starts[index] :][: spec.nbytes], spec)
            for index, spec in enumerate(specs)
            if spec.view is None
        }
        vars(self).update(
            specs=specs, starts=starts, _memory=memory, data=data, _stored=stored, reader=None
        )

    def copy_from(self, arrays: list[Any], but: Container[int] = ()) -> None:
        for index, stored in self._stored.items():
            if index in but:
                continue
            if type(stored) is np.ndarray:
                np.copyto(stored, arrays[index])
            else:
                stored.copy_(arrays[index].detach())

    def stored(self, index: int) -> Any:
        """One array, in the buffer's own memory, which the caller must not keep."""
        if (view := self.specs[index].view) is None:
            return self._stored[index]
        return view_of(self._stored[view[0]], self.specs[index])

    def copy_to(self, index: int, target: Any) -> Any:
        """Copies one array to `target`, or to a new array if it does not fit, and returns that."""
        spec, values = self.specs[index], self.stored(index)
        fits = can_hold(target, spec)
        if spec.kind == "numpy":
            if not fits:
                return values.copy()
            np.copyto(target, values)
            return target
        import torch

        target = target if fits else empty_tensor(spec)
        with torch.inference_mode(target.is_inference()):
            target.detach().copy_(values.detach())
        return target

    def equals(self, index: int, other: Any) -> bool:
        """Whether one array has the same bits as `other`."""
        if not self.specs[index].matches(spec_of(other)):
            return False
        data = bytes_of(other if isinstance(other, np.ndarray) else other.cpu())
        return bool((bytes_of(self.stored(index)) == data).all())


def can_hold(target: Any, spec: ArraySpec) -> bool:
    """Whether an array of `spec` can be written into `target`."""
    if not spec.matches(spec_of(target)):
        return False
    if spec.kind == "numpy" and not target.flags.writeable:
        return False
    strides = target.strides if spec.kind == "numpy" else target.stride()
    return not spec.nbytes or all(s or n < 2 for s, n in zip(strides, spec.shape, strict=True))


def empty_tensor(spec: ArraySpec) -> Any:
    tensor = _torch_tensors.new_tensor(spec.shape, constant(spec.dtype), spec.device, spec.strides)
    return _wrap_tensor(tensor, spec)


def view_of(base: Any, spec: ArraySpec) -> Any:
    """The view of `base` that `spec` describes. None if `base` is laid out otherwise."""
    if spec.view is None or len(spec.view) == 1:
        return base.view() if spec.kind == "numpy" else _wrap_tensor(base.detach(), spec)
    if not (is_contiguous(base) and locate(base).is_plain):
        return None
    data, (_, offset, *strides), size = bytes_of(base), spec.view, spec.itemsize
    if spec.kind == "numpy":
        return np.ndarray(spec.shape, to_numpy(spec.dtype), np.asarray(data), offset, strides)
    import torch

    data = torch.as_tensor(data[offset:])
    elements = data[: len(data) // size * size].view(constant(spec.dtype))
    view = elements.as_strided(spec.shape, [stride // size for stride in strides])
    return _wrap_tensor(view.detach(), spec)


def _array_over(data: NDArray[np.uint8], spec: ArraySpec) -> Any:
    if spec.kind == "numpy":
        return np.ndarray(spec.shape, to_numpy(spec.dtype), data)
    import torch

    # A view made in inference mode could not be written outside it.
    with torch.inference_mode(False):
        if not data.size:
            return torch.empty(spec.shape, dtype=constant(spec.dtype), device="cpu")
        return torch.frombuffer(data.data, dtype=constant(spec.dtype)).view(spec.shape)


def _wrap_tensor(tensor: Any, spec: ArraySpec) -> Any:
    """Makes it a parameter, and makes it require a gradient, if `spec` says so."""
    import torch

    if spec.kind == "parameter":
        return torch.nn.Parameter(tensor, spec.requires_grad)
    return tensor.requires_grad_(spec.requires_grad)
