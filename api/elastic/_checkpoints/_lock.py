"""A lock on a folder that the ranks of one job share, and that keeps every other job out.

A job has a random number. Each of its ranks read-locks the byte of the lock file at that offset,
and then asks the kernel whether any other byte is locked. Of two jobs, at least one sees the other.
The locks end with their process, so a crash leaves nothing to clean up.
"""

import errno
import fcntl
import logging
import os
import secrets
import struct
import time
from functools import cache
from pathlib import Path
from weakref import finalize

from kungfu.native import KungFuError

logger = logging.getLogger("kungfu")

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length (0 is to the end), pid
# Long enough for killed processes to end, and for two jobs that start together to get out of step.
_WAIT_SECONDS = 2.0
_UNSUPPORTED = errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL


class FolderLock:
    """Takes the lock for `job`, a positive number, and holds it until it is garbage."""

    def __init__(self, folder: Path, job: int) -> None:
        # A file, since NFS keeps a lock on a directory from other hosts.
        self._descriptor = os.open(folder / ".lock", os.O_RDONLY | os.O_CREAT, 0o666)
        finalize(self, os.close, self._descriptor)
        deadline = time.monotonic() + _WAIT_SECONDS
        try:
            while not self._try_lock(job):
                if time.monotonic() > deadline:
                    raise KungFuError(
                        f"Another job is running with its checkpoints in {folder}. Give each job "
                        "its own folder, or stop the other one."
                    )
                time.sleep(secrets.randbelow(100) / 1000)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            _warn_once(folder, error.strerror)

    def _try_lock(self, job: int) -> bool:
        self._call(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, job, 1)
        others = (0, job), (job + 1, 0)
        if all(self._call(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, *x) == fcntl.F_UNLCK for x in others):
            return True
        self._call(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, job, 1)
        return False

    def _call(self, command: int, kind: int, start: int, length: int) -> int:
        request = _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)
        return int(_FLOCK.unpack(fcntl.fcntl(self._descriptor, command, request))[0])


@cache
def _warn_once(folder: Path, reason: str) -> None:
    logger.warning(
        "Cannot lock %s: %s. Another job in it is noticed only by its checkpoints.", folder, reason
    )
