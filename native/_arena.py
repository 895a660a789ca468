"""One growing file of shared memory, from which long-lived arrays are cut.

Peers get the descriptor once and learn where an array lies by its offset. Each array has a
mapping of its own, so none moves when the file grows.

A failed call *withdraws* the array that peers were writing (`src/shm/direct.c`). It is an ordinary
array from then on, and its range is never used again, since a frozen peer may still write there.

An array's finalizer can run on any thread between any two lines, including lines here. It
therefore only queues its range, and whoever next finds the free list idle merges the queue in.
"""

import errno
import mmap
import operator
import os
import re
import threading
import weakref
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kungfu.native._library import ffi
from kungfu.native._shared_memory import READ_WRITE, libc, map_shared
from kungfu.native.cgroups import memory_limit
from kungfu.native.system_calls import SEAL_SHRINK, memfd_create, seal

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Reserving more than the machine has does not fail: it calls the OOM killer. Looking first
# costs too much for small arrays.
_CHECKED_SIZE = 16 << 20
_END_OF_FILE = 1 << 62
_PUNCH_HOLE = 0x01 | 0x02  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE
_MAP_FIXED = 0x10
_UINTPTR = ffi.typeof("uintptr_t")

_arenas: "weakref.WeakSet[Arena]" = weakref.WeakSet()


class Arena:
    """Allocates shared arrays, on any thread. `fd` closes when it and all its arrays are gone."""

    # Half of Linux's default limit on mappings. Using them all up would break malloc too.
    max_arrays = 32768

    def __init__(self) -> None:
        self.fd = memfd_create("kungfu-arena")
        self._close = weakref.finalize(self, os.close, self.fd)
        self._close.atexit = False
        # Whatever a peer has mapped stays inside the file.
        seal(self.fd, SEAL_SHRINK)
        self._process = os.getpid()
        self._keeps_pages = False
        self._lock = threading.RLock()
        self._editing = threading.Lock()  # Inside `_lock`, to notice that its holder has come back.
        self._free = [(0, _END_OF_FILE)]  # (start, end), sorted
        self._live: dict[int, Any] = {}  # each `kf_shared_array`, by address
        self._addresses: list[int] = []  # Sorted. Replaced, never changed: `locate` has no lock.
        self._released: deque[tuple[int, int, int]] = deque()  # (address, offset, size)
        _arenas.add(self)

    @property
    def inherited(self) -> bool:
        """True in a forked child, which needs an Arena of its own."""
        return os.getpid() != self._process

    @property
    def size(self) -> int:
        """The length of the file, which never shrinks."""
        return os.fstat(self.fd).st_size

    def allocate(self, nbytes: int) -> "NDArray[np.uint8]":
        """Page-aligned memory, reserved now so that touching it never raises SIGBUS."""
        # Not at the top, since the launcher and the router import this package and need no NumPy.
        import numpy as np

        nbytes = operator.index(nbytes)
        if nbytes < 0:
            raise ValueError(f"cannot allocate {nbytes} bytes")
        if self.inherited:
            raise OSError(errno.EBADF, "this shared memory belongs to the parent process")
        if not nbytes:
            return np.empty(0, np.uint8)
        if len(self._live) >= self.max_arrays:
            raise MemoryError(f"at most {self.max_arrays} arrays can be in shared memory at once")
        if nbytes >= _CHECKED_SIZE and nbytes > (available := _available_memory(self._kept())):
            raise MemoryError(f"cannot reserve {nbytes} bytes of shared memory: {available} remain")

        size = _whole_pages(nbytes)
        with self._edit():
            offset = self._take(size)
        try:
            address = self._reserve_and_map(offset, size)
        except BaseException:
            self._give_back(0, offset, size)
            raise
        # The base of the array and all its views. The memory goes when this does.
        owner = ffi.buffer(ffi.cast("char *", address), nbytes)
        array = ffi.new("kf_shared_array *", [ffi.cast("char *", address), nbytes, offset])
        weakref.finalize(owner, self._release, address, offset, size).atexit = False
        with self._edit():
            self._live[address] = array
            addresses = self._addresses.copy()
            insort(addresses, address)
            self._addresses = addresses
        return np.frombuffer(owner, np.uint8)

    def locate(self, address: int, nbytes: int) -> int:
        """The address of the `kf_shared_array` that holds a range and is still shared, else 0."""
        addresses = self._addresses
        if addresses and (index := bisect_right(addresses, address)):
            start = addresses[index - 1]
            array = self._live.get(start)
            if array and address + nbytes <= start + array.bytes and not array.is_withdrawn:
                return int(ffi.cast(_UINTPTR, array))
        return 0

    def _kept(self) -> int:
        """The bytes of freed arrays that the file still holds."""
        if not self._keeps_pages:
            return 0
        return self.size - sum(array.bytes for array in self._live.copy().values())

    def _reserve_and_map(self, offset: int, size: int) -> int:
        try:
            os.posix_fallocate(self.fd, offset, size)
            return map_shared(self.fd, offset, size, READ_WRITE)
        except OSError as error:
            message = f"cannot reserve {size} bytes of shared memory: {error.strerror}"
            raise OSError(error.errno, message) from None

    def _release(self, address: int, offset: int, size: int) -> None:
        if self.inherited:
            libc.munmap(address, size)
        else:
            self._give_back(address, offset, size)

    def _give_back(self, address: int, offset: int, size: int) -> None:
        # Sandboxes such as gVisor punch no holes. If both fail, later arrays get the pages.
        if libc.fallocate(self.fd, _PUNCH_HOLE, offset, size) and address:
            self._keeps_pages |= bool(libc.madvise(address, size, mmap.MADV_REMOVE))
        self._released.append((address, offset, size))
        self._collect()

    @contextmanager
    def _edit(self) -> Iterator[None]:
        try:
            with self._lock:
                if self._editing.locked():
                    raise OSError(errno.EDEADLK, "a finalizer or signal interrupted an allocation")
                with self._editing:
                    self._merge_released()
                    yield
        finally:
            self._collect()

    def _collect(self) -> None:
        """Returns released ranges to the free list. If the lock is held, its holder does so."""
        while self._released and self._lock.acquire(blocking=False):
            try:
                if self._editing.locked():
                    return
                with self._editing:
                    self._merge_released()
            finally:
                self._lock.release()

    def _take(self, size: int) -> int:
        """The lowest range that fits, which keeps the file short."""
        for index, (start, end) in enumerate(self._free):
            if end - start >= size:
                self._free[index : index + 1] = [(start + size, end)] if end - start > size else []
                return start
        raise MemoryError(f"cannot reserve {size} bytes of shared memory")

    def _merge_released(self) -> None:
        while self._released:
            address, start, size = self._released.popleft()
            if array := self._live.pop(address, None):
                addresses = self._addresses.copy()
                del addresses[bisect_left(addresses, address)]
                self._addresses = addresses
            # Only now, or `locate` could take this address's next user for ours.
            if address:
                libc.munmap(address, size)
            if array and array.is_withdrawn:
                continue
            end = start + size
            first = last = bisect_left(self._free, (start, end))
            if first and self._free[first - 1][1] == start:
                first -= 1
                start = self._free[first][0]
            if last < len(self._free) and self._free[last][0] == end:
                end = self._free[last][1]
                last += 1
            self._free[first:last] = [(start, end)]

    def _detach_from_parent(self) -> None:
        """Makes a forked child's arrays private, as any other array would be."""
        live, self._live, self._addresses = self._live.copy(), {}, []
        for address, array in live.items():
            whole = address, address + _whole_pages(array.bytes)
            for start, end in _shared_parts(*whole) if array.is_withdrawn else [whole]:
                flags, offset = mmap.MAP_PRIVATE | _MAP_FIXED, array.offset + start - address
                libc.mmap(start, end - start, READ_WRITE, flags, self.fd, offset)
        self._close()
        self.fd = -1


def _whole_pages(nbytes: int) -> int:
    return -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE


def _shared_parts(start: int, end: int) -> list[tuple[int, int]]:
    found = re.findall(rb"(?m)^(\w+)-(\w+) rw-s", Path("/proc/self/maps").read_bytes())
    parts = [(max(start, int(low, 16)), min(end, int(high, 16))) for low, high in found]
    return [(low, high) for low, high in parts if low < high]


def _available_memory(kept: int) -> int:
    """An upper bound: what the machine can spare and the `kept` bytes, within our group's limit."""
    bounds = [memory_limit()]
    with suppress(OSError, KeyError):
        rows = map(str.split, Path("/proc/meminfo").read_text().splitlines())
        kibibytes = {row[0]: int(row[1]) for row in rows}
        bounds.append((kibibytes["MemAvailable:"] + kibibytes["SwapFree:"]) * 1024 + kept)
    return min(bounds)


def _after_fork() -> None:
    for arena in list(_arenas):
        arena._detach_from_parent()


os.register_at_fork(after_in_child=_after_fork)
