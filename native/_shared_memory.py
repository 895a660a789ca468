"""Shared memory with no name: it cannot outlive its users, and takes no room in /dev/shm."""

import errno
import os
from typing import Any

from kungfu.native._library import ffi, lib
from kungfu.native.system_calls import SEAL_GROW, SEAL_SHRINK, memfd_create, seal


def create_shared(size: int) -> int:
    """Returns a descriptor for `size` zeroed bytes, or raises OSError.

    The pages are reserved now and the size is sealed, so touching them never raises SIGBUS.
    """
    if size <= 0:
        raise ValueError(f"shared memory needs a positive size, not {size}")
    fd = memfd_create("kungfu")
    try:
        os.posix_fallocate(fd, 0, size)
        seal(fd, SEAL_SHRINK | SEAL_GROW)
    except BaseException:
        os.close(fd)
        raise
    return fd


class SharedMapping:
    """The first `size` bytes of `fd`, at `pointer`. The caller may close `fd` at once.

    Only `close` unmaps, because C code may still hold the pointer. Forked children lack the memory.
    """

    def __init__(self, fd: int, size: int, *, writable: bool = True) -> None:
        actual = os.fstat(fd).st_size
        if actual < size:
            raise OSError(errno.EINVAL, f"cannot map {size} bytes of shared memory with {actual}")
        self.size = size
        self.pointer: Any = lib.kf_map_shared(fd, size, writable)
        if self.pointer == ffi.NULL:
            raise OSError(ffi.errno, os.strerror(ffi.errno))
        self._process = os.getpid()

    def close(self) -> None:
        pointer, self.pointer = self.pointer, ffi.NULL
        # In a forked child, these addresses may by now belong to something else.
        if pointer != ffi.NULL and os.getpid() == self._process:
            lib.kf_unmap_shared(pointer, self.size)
