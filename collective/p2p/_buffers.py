"""The two ends of a transfer, in host memory even when the user's array is on a GPU.

Both are made on the user's thread, which is where a GPU array's stream has its meaning.
"""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kungfu.collective._errors import MismatchError
from kungfu.collective.arrays import DataType, View, new_host_array, read_array, write_array
from kungfu.native import Mirror, ffi
from kungfu.transport.timers import Deadline

Bytes = NDArray[np.uint8]

# A loop's shortest sleep is a millisecond, which is far longer than a small copy.
_POLLING_SECONDS = 200e-6
_BYTES_PER_TURN = 4 << 20
# Up to here a copy adds little to a send, and lets its caller reuse the array at once.
_LARGEST_COPIED = 256 << 10


class MessageSpec(NamedTuple):
    """The dtype, shape and kind of the array that a message holds."""

    dtype: DataType
    shape: tuple[int, ...]
    is_tensor: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class SendBuffer:
    """An array to send. With `snapshot`, or if it overlaps `target`, it is a copy once loaded."""

    def __init__(self, x: Any, *, snapshot: bool = False, target: View | None = None) -> None:
        view = read_array(x)
        self.spec = MessageSpec(view.dtype, view.shape, view.is_tensor)
        self.is_snapshot = snapshot
        self._view: View | None = None  # Keeps a GPU array alive while it is copied.
        self._mirror: Mirror | None = None
        if view.device is not None and view.nbytes:
            self._view, self._mirror = view, Mirror(view.device, None)
        elif snapshot or view.nbytes <= _LARGEST_COPIED or (target and _overlap(view, target)):
            self.data: Bytes = view.host_bytes().copy()
        else:
            self.data = view.bytes()

    async def load(self) -> None:
        """Makes `data` valid."""
        if self._mirror is None:
            return
        await _poll(self._mirror.wait_loaded)
        self.data = pinned = _pinned(self._mirror.source_address, self.spec.nbytes)
        if self.is_snapshot:  # Pinned memory is too scarce to be kept.
            self.data = np.empty_like(pinned)
            for start in range(0, pinned.size, _BYTES_PER_TURN):
                self.data[start : start + _BYTES_PER_TURN] = pinned[start : start + _BYTES_PER_TURN]
                await asyncio.sleep(0)
            self.release()

    def release(self) -> None:
        if self._mirror is not None:
            self._mirror.close()
            self._mirror = self._view = None


class ReceiveBuffer:
    """Where an array lands: in `out`, or else in a new one."""

    def __init__(self, out: Any) -> None:
        self.out = None if out is None else write_array(out)
        self._view = self.out
        self._mirror: Mirror | None = None
        if self.out is not None and self.out.device is not None and self.out.nbytes:
            self._mirror = Mirror(None, self.out.device)

    def fits(self, spec: MessageSpec) -> bool:
        return self.out is None or (self.out.dtype, self.out.shape) == spec[:2]

    def mismatch(self, spec: MessageSpec, rank: int, verb: str, advice: str) -> MismatchError:
        found = spec.dtype.describe(spec.shape)
        return MismatchError(f"rank {rank} {verb} {found}, but out is {self.out}. {advice}")

    def space(self, spec: MessageSpec) -> Bytes:
        """The host memory into which to receive an array of this `spec`."""
        if self.out is None:
            self._view = new_host_array(spec.dtype, spec.shape, prefer_tensor=spec.is_tensor)
        assert self._view is not None
        if self._mirror is not None:
            return _pinned(self._mirror.target_address, self._view.nbytes)
        return self._view.host_bytes()

    async def result(self) -> Any:
        """Gives the filled array. It awaits only a copy to a GPU."""
        if self._mirror is not None:
            self._mirror.store_all()
            await _poll(self._mirror.wait_settled)
        assert self._view is not None
        return self._view.result()

    def release(self) -> None:
        if self._mirror is not None:
            self._mirror.close()


def _overlap(one: View, other: View) -> bool:
    return one.address < other.address + other.nbytes and other.address < one.address + one.nbytes


def _pinned(address: int, nbytes: int) -> Bytes:
    return np.frombuffer(ffi.buffer(ffi.cast("char *", address), nbytes), np.uint8)


async def _poll(wait: Callable[[float], None]) -> None:
    """Awaits a GPU copy without blocking the loop."""
    spinning = Deadline(_POLLING_SECONDS)
    while True:
        with suppress(TimeoutError):
            return wait(0)
        await asyncio.sleep(0 if spinning.time_left else 1e-3)
