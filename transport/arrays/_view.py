"""`View`: the address, dtype and shape of any array, as the engine needs them."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from enum import Enum
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from kungfu.native import DeviceMemory, Mirror, ffi
from kungfu.transport.arrays._dtypes import DataType

# Whole-array copies wait only for this rank's own GPU, never for a peer.
_DEVICE_TIMEOUT = 30 * 60.0


class Access(Enum):
    READ = "read"
    WRITE = "write"  # The old contents do not matter.
    UPDATE = "update"


# Looking a member up on its class is slow enough to show in a small call.
READ, WRITE, UPDATE = Access.READ, Access.WRITE, Access.UPDATE


@dataclass(slots=True, eq=False, repr=False)
class View:
    """`nbytes` at `address`, in C order and native byte order, valid while the View lives."""

    is_tensor: ClassVar[bool] = False
    # Whether its owner's GPU work can be made to wait for a call, so that the call need not wait.
    follows_streams: ClassVar[bool] = False

    dtype: DataType
    shape: tuple[int, ...]
    count: int
    nbytes: int
    address: int
    memory: Any  # Keeps `address` valid.
    original: Any
    device: DeviceMemory | None = None

    def __str__(self) -> str:
        return self.dtype.describe(self.shape)

    def overlaps(self, other: "View") -> bool:
        return -self.nbytes < self.address - other.address < other.nbytes

    def placement(self) -> tuple[int, tuple[int, ...] | None]:
        """Of an array to be written: its own address, and if this is a copy, its byte strides."""
        return self.address, None

    def bytes(self) -> NDArray[np.uint8]:
        """The same memory as a flat array, which keeps it alive."""
        if self.device is not None:
            raise TypeError("this array is in GPU memory, which the host cannot address")
        if not self.nbytes:
            return np.empty(0, np.uint8)
        if self.is_tensor:
            return borrow(self.memory, self.address, (self.nbytes,), "|u1")
        return np.frombuffer(self.memory, np.uint8)

    def host_bytes(self) -> NDArray[np.uint8]:
        """As `bytes`, but a copy if the array is on a GPU."""
        if self.device is None:
            return self.bytes()
        self.copy_to(data := np.empty(self.nbytes, np.uint8))
        return data

    def copy_to(self, data: NDArray[np.uint8]) -> None:
        if self.device is None:
            data[:] = self.bytes()
        elif self.nbytes:
            with closing(Mirror(self.device, None)) as mirror:
                mirror.wait_loaded(_DEVICE_TIMEOUT)
                ffi.memmove(data, ffi.cast("char *", mirror.source_address), self.nbytes)

    def copy_from(self, data: NDArray[np.uint8]) -> None:
        if self.device is None:
            self.bytes()[:] = data
        elif self.nbytes:
            with closing(Mirror(None, self.device)) as mirror:
                ffi.memmove(ffi.cast("char *", mirror.target_address), data, self.nbytes)
                mirror.store_all()
                mirror.wait_settled(_DEVICE_TIMEOUT)

    def result(self) -> Any:
        """What the user should get. Call it once the memory holds its final value."""
        return self.original

    def order_own_work(self, order: Callable[[int], None]) -> bool:
        """After a call, on any thread. Gives `order` the stream of our own work on the array.

        Returns whether its memory may then be freed before the call's kernel has run.
        """
        return False

    def order_callers_work(self, order: Callable[[int], None]) -> None:
        """On the thread that gets the result, makes its stream wait for the call."""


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
    interface = {"version": 3, "data": (address, read_only), **layout}
    return np.asarray(SimpleNamespace(owner=owner, __array_interface__=interface))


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
