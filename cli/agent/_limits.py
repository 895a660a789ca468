"""Naming the limit of the system that an error comes from, with the way to raise it."""

from __future__ import annotations

import errno
import resource


def explain_limit(error: BaseException) -> str | None:
    """None if `error` comes from no limit."""
    code = error.errno if isinstance(error, OSError) else None
    memory = _show(resource.RLIMIT_AS, "-v", 1024)
    if code == errno.EMFILE:
        return (
            f"out of file descriptors ({_show(resource.RLIMIT_NOFILE, '-n')}). Each worker and "
            "each host takes up to five. Raise the hard limit, or run fewer"
        )
    if code == errno.ENFILE:
        return "the whole machine is out of file descriptors. Raise the sysctl fs.file-max"
    if code == errno.E2BIG:
        return (
            "the arguments and variables are too long. Linux takes 128 KiB for each, and a "
            "quarter of ulimit -s for all. Pass the long ones in a file"
        )
    if code == errno.ENOMEM or isinstance(error, MemoryError):
        return f"out of memory ({memory}). Raise the limit, or run fewer workers"
    if code == errno.EAGAIN or (isinstance(error, RuntimeError) and "new thread" in str(error)):
        return (
            f"out of processes and threads ({_show(resource.RLIMIT_NPROC, '-u')}, and {memory}). "
            "Raise those or the container's pids.max, or run fewer workers"
        )
    return None


def _show(limit: int, flag: str, unit: int = 1) -> str:
    value = resource.getrlimit(limit)[0]
    return f"ulimit {flag} is {'unlimited' if value == resource.RLIM_INFINITY else value // unit}"
