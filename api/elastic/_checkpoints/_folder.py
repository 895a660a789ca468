"""Lists, adds, prunes and reads the checkpoints in a folder. It talks to no other rank."""

import logging
import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from kungfu.elastic._checkpoints._file import DamagedCheckpointError, read_file, write_file
from kungfu.elastic._checkpoints._lock import FolderLock
from kungfu.elastic._snapshots._snapshot import SnapshotSet
from kungfu.native import KungFuError

logger = logging.getLogger("kungfu")

_NAME = re.compile(r"commit-([0-9]+)\.kungfu")
_TEMPORARY = re.compile(r"\.commit-[0-9]+\.kungfu\.[0-9a-f]{8}\.tmp")

# By real path. Within a process, a folder belongs to the State that named it last.
_owners: WeakValueDictionary[Path, "CheckpointFolder"] = WeakValueDictionary()


class CheckpointFolder:
    """The folder to which one State writes."""

    def __init__(self, path: Path, keep: int) -> None:
        self.path, self._real_path, self._keep = path, path.resolve(), keep
        self._lock: FolderLock | None = None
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
        self._lock = FolderLock(self.path, job)

    def refuse_newer(self, commit: int) -> None:
        """Raises if a file is newer than `commit`, since the next start would take that one."""
        for number, path in list_files(self.path).items():
            # A rank that is now lost may have been one commit ahead of the survivors.
            if number > commit + 1:
                raise KungFuError(
                    f"The job is at commit {commit}, and has not loaded the newer checkpoint "
                    f"{path}. Start it again to resume from there, or move that file away."
                )

    def write(self, commit: SnapshotSet) -> None:
        """Adds a checkpoint, and deletes those that are no longer to be kept."""
        # First, since what a killed writer left may take the room that this file needs.
        for path in self.path.iterdir():
            if _TEMPORARY.fullmatch(path.name):
                path.unlink(missing_ok=True)
        self._prune(commit.number)
        write_file(self.path / f"commit-{commit.number:010}.kungfu", commit)
        self._prune(commit.number)

    def _prune(self, newest: int) -> None:
        for path in [x for n, x in list_files(self.path).items() if n <= newest][self._keep :]:
            path.unlink(missing_ok=True)


def list_files(folder: Path) -> dict[int, Path]:
    """The checkpoints by number, newest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))


def read_newest(folder: Path) -> tuple[Path, SnapshotSet]:
    """Reads the newest file that is not damaged."""
    damages: dict[Path, str] = {}
    for path in (files := list_files(folder)).values():
        try:
            commit = read_file(path)
        except DamagedCheckpointError as error:
            damages[path] = str(error)
        except FileNotFoundError:
            if list_files(folder) == files:
                raise
            return read_newest(folder)  # A live job has replaced it with a newer one.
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
