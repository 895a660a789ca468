"""Shared memory with no name: it cannot outlive its users, and takes no room in /dev/shm."""

import ctypes
import errno
import mmap
import os
from contextlib import suppress
from typing import Any

from kungfu.native._library import ffi
from kungfu.native.system_calls import SEAL_GROW, SEAL_SHRINK, memfd_create, seal

READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FAILED = ctypes.c_size_t(-1).value
_OVERCOMMIT = "/proc/sys/vm/overcommit_memory"

# Python's own mmap would keep a descriptor for every mapping.
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_size_t
libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_size_t] * 2
libc.madvise.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int]
libc.fallocate.argtypes = [ctypes.c_int] * 2 + [ctypes.c_int64] * 2


def map_shared(fd: int, offset: int, size: int, protection: int) -> int:
    """Returns the address of a new mapping, or raises OSError."""
    address: int = libc.mmap(0, size, protection, mmap.MAP_SHARED, fd, offset)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def create_shared(size: int) -> int:
    """Returns a descriptor for `size` zeroed bytes, or raises OSError.

    Touching them never raises SIGBUS: the size is sealed, and a kernel that may refuse a page
    later is asked for all of them now. Any other is not, since all ranks would wait meanwhile.
    """
    if size <= 0:
        raise ValueError(f"shared memory needs a positive size, not {size}")
    fd = memfd_create("kungfu")
    try:
        os.ftruncate(fd, size)
        if not _overcommits():
            os.posix_fallocate(fd, 0, size)
        seal(fd, SEAL_SHRINK | SEAL_GROW)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _overcommits() -> bool:
    with suppress(OSError), open(_OVERCOMMIT, "rb", buffering=0) as setting:
        return setting.read(1) in (b"0", b"1")
    return False


class SharedMapping:
    """The first `size` bytes of `fd`, at `pointer`. The caller may close `fd` at once.

    Only `close` unmaps, because C code may still hold the pointer. Forked children lack the memory.
    """

    def __init__(self, fd: int, size: int, *, writable: bool = True) -> None:
        actual = os.fstat(fd).st_size
        if actual < size:
            raise OSError(errno.EINVAL, f"cannot map {size} bytes of shared memory with {actual}")
        self.size = size
        self._address = map_shared(fd, 0, size, READ_WRITE if writable else mmap.PROT_READ)
        # Best effort: a child that inherits the mapping merely keeps the memory alive.
        libc.madvise(self._address, size, mmap.MADV_DONTFORK)
        self.pointer: Any = ffi.cast("char *", self._address)
        self._process = os.getpid()

    def close(self) -> None:
        pointer, self.pointer = self.pointer, ffi.NULL
        # In a forked child, these addresses may by now belong to something else.
        if pointer != ffi.NULL and os.getpid() == self._process:
            libc.munmap(self._address, self.size)
