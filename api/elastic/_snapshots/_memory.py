"""Where the elements of NumPy arrays and dense tensors lie, and which of them share memory."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from kungfu._frameworks._torch_tensors import is_tensor

# The index of a base array. Then, unless the two are the same, an offset and strides in bytes.
ViewSpec = tuple[int, ...]


class MemoryLocation(NamedTuple):
    """Where an array lies. Arrays with equal locations are the same elements."""

    device: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int
    dtype: str
    is_plain: bool  # False if its bytes are swapped, or to be negated or conjugated

    def bounds(self) -> tuple[int, int]:
        """The address of its first byte, and the one after its last."""
        start, end = self.address, self.address + self.itemsize
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                start += (length - 1) * stride
            else:
                end += (length - 1) * stride
        return start, end


def locate(x: Any) -> MemoryLocation:
    if isinstance(x, np.ndarray):
        address, size, dtype = x.ctypes.data, x.itemsize, x.dtype
        return MemoryLocation("cpu", address, x.shape, x.strides, size, dtype.str, dtype.isnative)
    size, device = x.element_size(), "cpu" if x.is_cpu else str(x.device)
    strides, is_plain = tuple([n * size for n in x.stride()]), not (x.is_conj() or x.is_neg())
    return MemoryLocation(device, x.data_ptr(), (*x.shape,), strides, size, str(x.dtype), is_plain)


def is_contiguous(x: Any) -> bool:
    return bool(x.flags.c_contiguous if isinstance(x, np.ndarray) else x.is_contiguous())


def find_views(arrays: list[Any]) -> dict[int, ViewSpec]:
    """Finds the arrays that are the same as another, or lie within a contiguous one."""
    if len(arrays) < 2:
        return {}
    locations, order = {index: locate(arrays[index]) for index in _overlapping(arrays)}, []
    for index, location in locations.items():
        if all(location.shape):
            start, end = location.bounds()
            can_be_base = location.is_plain and is_contiguous(arrays[index])
            order.append((location.device, start, -end, not can_be_base, index))
    views: dict[int, ViewSpec] = {}
    first: dict[MemoryLocation, int] = {}
    base, base_end = -1, ("", 0)
    for device, _, negated_end, cannot_be_base, index in sorted(order):
        location = locations[index]
        if (twin := first.setdefault(location, index)) != index:
            views[index] = views.get(twin, (twin,))
        elif location.is_plain and (device, -negated_end) <= base_end:
            views[index] = base, location.address - locations[base].address, *location.strides
        elif not cannot_be_base:
            base, base_end = index, (device, -negated_end)
    return views


def _overlapping(arrays: list[Any]) -> Iterator[int]:
    """The indices of the arrays whose bounds overlap another's. This spares most a `locate`."""
    spans, reached = sorted((*_bounds(x), index) for index, x in enumerate(arrays)), 0
    for (start, end, index), (next_start, _, _) in pairwise([*spans, (math.inf, 0, 0)]):
        if start < reached or next_start < end:
            yield index
        reached = max(reached, end)


def _bounds(x: Any) -> tuple[int, int]:
    if isinstance(x, np.ndarray) or not x.is_contiguous():
        return locate(x).bounds()
    return (start := x.data_ptr()), start + x.nbytes


def memory_owner(x: Any) -> Any:
    """The object that lives exactly as long as the memory of `x`. None if that is unknown."""
    while isinstance(x, np.ndarray) and x.base is not None:
        x = x.base
    if isinstance(x, np.ndarray):
        return x
    # A storage that cannot be resized may be borrowed.
    return storage if is_tensor(x) and (storage := x.untyped_storage()).resizable() else None


def allocation_of(x: Any) -> tuple[int, int]:
    """The address and size of the largest known array or storage that `x` is a view of."""
    if not isinstance(x, np.ndarray):
        return x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()
    while isinstance(x.base, np.ndarray):
        x = x.base
    return x.ctypes.data, x.nbytes


def bytes_between(owner: Any, start: int, end: int) -> Any:
    """A view of the bytes of a `memory_owner` between two addresses."""
    if isinstance(owner, np.ndarray):
        data, address = owner.ravel("K").view(np.uint8), owner.ctypes.data
    else:
        import torch

        address = owner.data_ptr()
        data = torch.empty(0, dtype=torch.uint8, device=owner.device).set_(owner)
    return data[start - address : end - address]
