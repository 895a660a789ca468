"""Says which of the system's limits an error comes from, and how to raise it."""

import errno
import os
import resource

__all__ = [
    "OUT_OF_DESCRIPTORS",
    "SHORTAGE_SECONDS",
    "can_open",
    "explain_errno",
    "explain_open_files",
    "explain_shortage",
    "no_memory_for",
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
    fixes = [] if space == resource.RLIM_INFINITY else [f"`ulimit -v` (now {space // 1024} KiB)"]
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


def no_memory_for(what: object) -> MemoryError:
    return MemoryError(f"this process cannot hold {what}: {explain_errno(errno.ENOMEM)}.")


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


def explain_shortage(error: BaseException) -> str | None:
    """A sentence with the limit and the fix, if `error` is for want of descriptors or memory."""
    code = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)
    return f"{explain_errno(code)}." if code in (*OUT_OF_DESCRIPTORS, errno.ENOMEM) else None
