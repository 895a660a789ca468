"""Where the elements of NumPy arrays and dense tensors lie, and which of them share memory."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

# The index of a base array. Then, unless the two are alike, an offset and strides in bytes.
View = tuple[int, ...]


class Location(NamedTuple):
    """Arrays with equal locations are the same elements."""

    device: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    itemsize: int
    dtype: str
    is_plain: bool  # False if its bytes are swapped, or to be negated or conjugated

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def bounds(self) -> tuple[int, int]:
        start, end = self.address, self.address + self.itemsize
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                start += (length - 1) * stride
            else:
                end += (length - 1) * stride
        return start, end


def locate(x: Any) -> Location:
    if isinstance(x, np.ndarray):
        address, dtype = x.ctypes.data, x.dtype
        return Location("cpu", address, x.shape, x.strides, x.itemsize, dtype.str, dtype.isnative)
    size, device = x.element_size(), "cpu" if x.is_cpu else str(x.device)
    strides, is_plain = tuple([n * size for n in x.stride()]), not (x.is_conj() or x.is_neg())
    return Location(device, x.data_ptr(), tuple(x.shape), strides, size, str(x.dtype), is_plain)


def is_contiguous(x: Any) -> bool:
    return bool(x.flags.c_contiguous if isinstance(x, np.ndarray) else x.is_contiguous())


def find_views(arrays: list[Any], locations: list[Location]) -> dict[int, View]:
    """Those arrays that are the same as another, or lie within a contiguous one."""
    order = []
    for index, location in enumerate(locations):
        if all(location.shape):
            start, end = location.bounds()
            can_be_base = location.is_plain and is_contiguous(arrays[index])
            order.append((location.device, start, -end, not can_be_base, index))
    views: dict[int, View] = {}
    first: dict[Location, int] = {}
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


def owner_of(x: Any) -> Any:
    """What lives exactly as long as the memory of `x`. None if another library owns that."""
    while isinstance(x, np.ndarray) and x.base is not None:
        x = x.base
    if isinstance(x, np.ndarray):
        return x
    is_tensor = isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))
    # A storage that cannot be resized may be borrowed.
    return storage if is_tensor and (storage := x.untyped_storage()).resizable() else None


def whole_of(x: Any) -> tuple[int, int]:
    """The address and size of the largest known array or storage that `x` is a view of."""
    if not isinstance(x, np.ndarray):
        return x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()
    while isinstance(x.base, np.ndarray):
        x = x.base
    return x.ctypes.data, x.nbytes


def bytes_in(owner: Any, start: int, end: int) -> Any:
    """Those between two addresses."""
    if isinstance(owner, np.ndarray):
        data, address = owner.ravel("K").view(np.uint8), owner.ctypes.data
    else:
        torch, address = sys.modules["torch"], owner.data_ptr()
        data = torch.empty(0, dtype=torch.uint8, device=owner.device).set_(owner)
    return data[start - address : end - address]
