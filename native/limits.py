"""Says which of the system's limits an error comes from, and how to raise it."""

import errno
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager

from kungfu.native._errors import KungFuError

__all__ = [
    "OUT_OF_DESCRIPTORS",
    "SHORTAGE_SECONDS",
    "can_open",
    "explain_errno",
    "explain_open_files",
    "naming_limits",
    "open_file_limit",
]

OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
# Connections that are closing may end a shortage of descriptors. One that lasts this long fails.
SHORTAGE_SECONDS = 1.0


def explain_errno(code: int) -> str:
    """Its text. For a shortage, the limit and the fix. EAGAIN stands for a thread's start."""
    if code == errno.EMFILE:
        return explain_open_files(open_file_limit())
    if code == errno.ENFILE:
        return "its machine has reached its limit of open files. Raise the sysctl fs.file-max"
    if code not in (errno.ENOMEM, errno.EAGAIN):
        return os.strerror(code)
    space = resource.getrlimit(resource.RLIMIT_AS)[0]
    fixes = [] if space == resource.RLIM_INFINITY else [f"`ulimit -v`, now {space // 1024} KiB"]
    if code == errno.ENOMEM:
        return f"it is out of memory. Raise {' or '.join([*fixes, 'the memory limit of its job'])}"
    fixes += "`ulimit -u`", "its cgroup's pids.max"
    return f"it cannot start a thread. Raise {', or '.join(fixes)}"


def explain_open_files(limit: int) -> str:
    return (
        f"it has reached its limit of {limit} open files. "
        "Raise that with `ulimit -n`, or close the groups and files that are no longer needed"
    )


def open_file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def can_open(count: int) -> bool:
    """Whether so many more descriptors could be opened now."""
    opened = []
    try:
        for _ in range(count):
            opened.append(os.eventfd(0, os.EFD_CLOEXEC))
    except OSError as error:
        if error.errno not in OUT_OF_DESCRIPTORS:
            raise
    finally:
        for descriptor in opened:
            os.close(descriptor)
    return len(opened) == count


@contextmanager
def naming_limits(failure: str) -> Iterator[None]:
    """Turns a shortage of descriptors or memory into a KungFuError that begins with `failure`."""
    try:
        yield
    except (OSError, MemoryError) as error:
        code = getattr(error, "errno", errno.ENOMEM)
        if code not in (*OUT_OF_DESCRIPTORS, errno.ENOMEM):
            raise
        raise KungFuError(f"{failure}: {explain_errno(code)}.") from error
