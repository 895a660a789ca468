"""What `os` and `fcntl` lack in a Python that was built for an old libc, as conda's is.

The launcher sends this module to each host as source, so it keeps to Python 3.8 and the standard
library.
"""

from __future__ import annotations

import errno
import fcntl
import os

__all__ = ["pidfd_open"]


SEAL_SHRINK, SEAL_GROW = 2, 4
_F_ADD_SEALS = 1033
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_PIDFD_OPEN = 434


def memfd_create(name: str) -> int:
    flags = _MFD_CLOEXEC | _MFD_ALLOW_SEALING
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name, flags)
    if (number := _MEMFD_CREATE.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, "this Python has no memfd_create")
    return _call(number, name.encode(), flags)


def seal(descriptor: int, seals: int) -> None:
    fcntl.fcntl(descriptor, _F_ADD_SEALS, seals)


def pidfd_open(pid: int) -> int:
    return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else _call(_PIDFD_OPEN, pid, 0)


def _call(*arguments: int | bytes) -> int:
    import ctypes

    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := ctypes.CDLL(None, use_errno=True).syscall(*words)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)
