"""`View`: the address, dtype and shape of any array, as the engine needs them."""

from collections.abc import Iterable
from enum import Enum
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from kungfu.collective.arrays._dtypes import DataType
from kungfu.native import DeviceMemory


class Access(Enum):
    READ = "read"
    WRITE = "write"  # The old contents do not matter.
    UPDATE = "update"


# Looking a member up on its class is slow enough to show in a small call.
READ, WRITE, UPDATE = Access.READ, Access.WRITE, Access.UPDATE


class View:
    """`nbytes` at `address`, in C order and native byte order, valid while the View lives."""

    __slots__ = ("_memory", "_original", "address", "count", "device", "dtype", "nbytes", "shape")
    is_tensor: ClassVar[bool] = False

    def __init__(
        self,
        dtype: DataType,
        shape: tuple[int, ...],
        count: int,
        nbytes: int,
        address: int,
        memory: Any,
        original: Any,
        device: DeviceMemory | None = None,
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.count = count
        self.nbytes = nbytes
        self.address = address
        self.device = device
        self._memory = memory  # Keeps `address` valid.
        self._original = original

    def bytes(self) -> NDArray[np.uint8]:
        """The same memory as a flat array, which keeps it alive."""
        if self.device is not None:
            raise TypeError("this array is in GPU memory, which the host cannot address")
        if not self.nbytes:
            return np.empty(0, np.uint8)
        if self.is_tensor:
            return borrow(self._memory, self.address, (self.nbytes,), "|u1")
        return np.frombuffer(self._memory, np.uint8)

    def result(self) -> Any:
        """What the user should get. Call it once the memory holds its final value."""
        return self._original


class _ArrayInterface:
    def __init__(self, owner: Any, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def borrow(
    owner: Any,
    address: int,
    shape: tuple[int, ...],
    typestr: str,
    strides: tuple[int, ...] | None = None,
    read_only: bool = False,
) -> NDArray[Any]:
    """A NumPy array over host memory that stays valid as long as `owner` lives."""
    layout = {"shape": shape, "typestr": typestr, "strides": strides}
    return np.asarray(
        _ArrayInterface(owner, {"version": 3, "data": (address, read_only), **layout})
    )


def refuse_overlap(shape: Iterable[int], strides: Iterable[int], itemsize: int) -> None:
    """Raises if elements may share memory, which they never do in a slice or transpose."""
    # Each axis must step over all that the finer ones span.
    span = itemsize
    for stride, length in sorted(zip(map(abs, strides), shape, strict=True)):
        if length > 1 and stride < span:
            raise ValueError(
                "cannot write to an array whose elements may share memory, as after "
                "broadcast_to, expand or as_strided. Pass a copy of it."
            )
        span += stride * (length - 1)


def read_only_error(original: Any) -> ValueError:
    return ValueError(
        f"cannot write to this {type(original).__name__}: it is read-only. "
        "Pass a writable array, or leave out= out to get a new one."
    )
