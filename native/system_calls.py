"""System calls that Python lacks: always, or when it was built for an old libc, as conda's is.

The launcher sends this module to each host as source. It must therefore run on Python 3.8, and
import only the standard library.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import signal

__all__ = ["adopt_orphans", "die_with_parent", "memfd_create", "pidfd_open"]

SEAL_SHRINK, SEAL_GROW = 2, 4
_F_ADD_SEALS = 1033
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_PIDFD_OPEN = 434
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

_libc = ctypes.CDLL(None, use_errno=True)
_libc.prctl.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4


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


def die_with_parent(parent: int, number: int = signal.SIGKILL) -> None:
    """Has the kernel send this process a signal when its parent ends. Safe right after a fork."""
    _libc.prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant that loses its own."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _call(*arguments: int | bytes) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := _libc.syscall(*words)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)
