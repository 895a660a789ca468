"""The two ends of a transfer, in host memory even when the user's array is on a GPU.

Both are made on the user's thread, which is where a GPU array's stream has its meaning.
Their generators yield while a GPU copies.
"""

import sys
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

import numpy as np

from kungfu.collective.p2p._notes import ARRAY, Note, spell_array
from kungfu.native import Mirror, Transfer, ffi, lib
from kungfu.transport.arrays import View, new_host_array, read_array, write_array

# Up to here, the mailbox copies a send that cannot go at once.
LARGEST_COPIED: int = lib.KF_LARGEST_EAGER
_BYTES_PER_TURN = 4 << 20


class SendBuffer:
    """An array to send. With `snapshot`, or if it overlaps `target`, `memory` is a copy."""

    mirror: Mirror | None = None

    def __init__(
        self,
        x: Any,
        *,
        snapshot: bool = False,
        target: View | None = None,
        sort: int = ARRAY,
    ) -> None:
        view = read_array(x)
        self.spelling, self.is_tensor = spell_array(view.dtype, view.shape, sort), view.is_tensor
        self.nbytes = nbytes = view.nbytes
        self.memory: Any = view, view.address, nbytes
        if view.device is not None and nbytes:
            self.mirror, self._view = Mirror(view.device, None), view
            # Pinned memory is too scarce to be kept.
            pinned = self.mirror, self.mirror.source_address, nbytes
            self.memory = np.empty(nbytes, np.uint8) if snapshot else pinned
        elif snapshot or (target is not None and view.overlaps(target)):
            self.memory = view.host_bytes().copy()

    @property
    def is_copy(self) -> bool:
        return isinstance(self.memory, np.ndarray)

    def load(self) -> Generator[None, None, None]:
        """Makes `memory` valid."""
        if self.mirror is None:
            return
        yield from _poll(self.mirror.wait_loaded)
        if self.is_copy:
            pinned = ffi.cast("char *", self.mirror.source_address)
            for start in range(0, self.nbytes, _BYTES_PER_TURN):
                part = self.memory[start : start + _BYTES_PER_TURN]
                ffi.memmove(part, pinned + start, part.size)
                yield
            self.release()

    def release(self) -> None:
        if self.mirror is not None:
            self.mirror.close()
            del self.mirror, self._view


class ReceiveBuffer:
    """Where an array lands: in `out`, or else in a new one."""

    mirror: Mirror | None = None
    out: View | None = None
    memory: Any = None
    _shape_in_place: tuple[int, ...] | None = None

    def __init__(self, out: Any, sort: int = ARRAY) -> None:
        if out is None:
            self.spelling = sort.to_bytes()
        else:
            self.out = self._view = view = write_array(out)
            self.spelling = spell_array(view.dtype, view.shape)
            self.memory = view, view.address, view.nbytes
            if view.device is not None and view.nbytes:
                self.mirror = Mirror(None, view.device)
                self.memory = self.mirror, self.mirror.target_address, view.nbytes

    def allocate(self, note: Note) -> Any:
        """New memory for the array that `note` describes."""
        self._view = view = new_host_array(note.dtype, note.shape, prefer_tensor=note.is_tensor)
        return view, view.address, view.nbytes

    def expect_in_place(self, note: Note) -> None:
        """Makes the result lie where the mailbox has put the message, which saves a copy."""
        # An empty array, which checks the dtype.
        self.allocate(note._replace(shape=(0,)))
        self._shape_in_place = note.shape

    def take(self, transfer: Transfer) -> None:
        if (shape := self._shape_in_place) is None:
            transfer.take()
            return
        transfer.take_in_place()
        module = sys.modules["torch"] if self._view.is_tensor else np
        flat = module.frombuffer(transfer, dtype=self._view.original.dtype)
        self._view = read_array(flat.reshape(shape))

    def store(self) -> Generator[None, None, None]:
        if self.mirror is not None:
            self.mirror.store_all()
            yield from _poll(self.mirror.wait_settled)

    def result(self) -> Any:
        """Gives the filled array, once it is stored."""
        return self._view.result()

    def release(self) -> None:
        if self.mirror is not None:
            self.mirror.close()


def _poll(wait: Callable[[float], None]) -> Generator[None, None, None]:
    while True:
        with suppress(TimeoutError):
            return wait(0)
        yield
