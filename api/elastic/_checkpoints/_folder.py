"""Locks, lists, adds, prunes and reads the checkpoints in a folder. It talks to no other rank."""

import errno
import fcntl
import logging
import os
import re
import secrets
import struct
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary, finalize

from kungfu.elastic._checkpoints._file import DamagedCheckpointError, Section, write_file
from kungfu.native import KungFuError

logger = logging.getLogger("kungfu")

T = TypeVar("T")

_NAME = re.compile(r"commit-([0-9]+)\.kungfu")
# What `atomic_write` leaves if its process is killed.
_TEMPORARY = re.compile(r"\.commit-[0-9]+\.kungfu\.[0-9a-f]{8}\.tmp")
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length (0 is to the end), pid
# Long enough for killed processes to end, and for two jobs that start together to get out of step.
_WAIT_SECONDS = 2.0
_UNSUPPORTED = errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL

# By real path. Within a process, a folder belongs to the State that named it last.
_owners: WeakValueDictionary[Path, "CheckpointFolder"] = WeakValueDictionary()


class CheckpointFolder:
    """The folder to which one State writes."""

    def __init__(self, path: Path, keep: int) -> None:
        self.path, self._real_path, self._keep = path, path.resolve(), keep
        self._lock: _FolderLock | None = None
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            message = f"{error.strerror}. Checkpoints need a folder that can be written"
            raise OSError(error.errno, message, str(self.path)) from None
        if (former := _owners.get(self._real_path)) is not None:
            former._lock = None
        _owners[self._real_path] = self

    def lock(self, job: int) -> None:
        """Keeps other jobs out, or raises if one is in."""
        if _owners.get(self._real_path) is not self:
            raise KungFuError(
                f"Another State of this job also writes its checkpoints to {self.path}, and each "
                "would resume from the other's. Give each State its own folder."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        # Anew each time, since the folder may have been deleted along with its lock.
        self._lock = _FolderLock(self.path, job)

    def refuse_newer(self, commit: int) -> None:
        """Raises if a file is newer than `commit`, since the next start would take that one."""
        for number, path in list_files(self.path).items():
            # A rank that is now lost may have been one commit ahead of the survivors.
            if number > commit + 1:
                raise KungFuError(
                    f"The job is at commit {commit}, and has not loaded the newer checkpoint "
                    f"{path}. Start it again to resume from there, or move that file away."
                )

    def write(self, number: int, sections: list[Section]) -> list[int]:
        """Adds a checkpoint, and deletes those that are no longer to be kept. Returns the rest."""
        # First, since what a killed writer left may take the room that this file needs.
        for path in self.path.iterdir():
            if _TEMPORARY.fullmatch(path.name):
                path.unlink(missing_ok=True)
        self._prune(number)
        write_file(self.path / f"commit-{number:010}.kungfu", number, sections)
        self._prune(number)
        return list(list_files(self.path))

    def _prune(self, newest: int) -> None:
        for path in [x for n, x in list_files(self.path).items() if n <= newest][self._keep :]:
            path.unlink(missing_ok=True)


class _FolderLock:
    """A lock that the ranks of one job share, and that keeps other jobs out until it is garbage.

    A job has a random positive number. Each rank read-locks the lock file's byte at that offset,
    and then asks the kernel whether any other byte is locked. Of two jobs, at least one sees the
    other. The locks end with their process, so a crash leaves nothing to clean up.
    """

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


def list_files(folder: Path) -> dict[int, Path]:
    """The checkpoints by number, newest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))


def read_newest(folder: Path, read: Callable[[Path], T]) -> tuple[Path, T]:
    """Reads the newest checkpoint that is not damaged."""
    damages: dict[Path, str] = {}
    for path in (files := list_files(folder)).values():
        try:
            commit = read(path)
        except DamagedCheckpointError as error:
            damages[path] = str(error)
        except FileNotFoundError:
            if list_files(folder) == files:
                raise
            return read_newest(folder, read)  # A live job has replaced it with a newer one.
        else:
            fall_back(damages, path, set_aside=False)
            return path, commit
    refuse_if_damaged(damages.values())
    raise FileNotFoundError(f"{folder} holds no checkpoint, which would be a commit-N.kungfu")


def fall_back(damages: dict[Path, str], fallback: Path, *, set_aside: bool) -> None:
    """Warns of damaged files. Those that are set aside do not count among those to keep."""
    for path, damage in damages.items():
        if set_aside:
            with suppress(FileNotFoundError):  # Every rank that shares the folder has found it.
                path.replace(path.with_name(f"{path.name}.damaged"))
        logger.warning("A checkpoint is damaged: %s. Falling back to %s.", damage, fallback)


def refuse_if_damaged(damages: Iterable[str]) -> None:
    if found := "; ".join(dict.fromkeys(damages)):
        raise KungFuError(
            f"Every checkpoint is damaged: {found}. Put back a good copy, or move them away to "
            "start afresh."
        )


def _after_fork() -> None:
    """Closes the locks in a child: a loader's process may outlive its rank, and hold them."""
    for folder in _owners.values():
        folder._lock = None


os.register_at_fork(after_in_child=_after_fork)
