"""One process's view of a folder of checkpoints: listing, adding, pruning and reading them."""

import logging
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from kungfu.elastic.checkpoints import _file as _checkpoint_file
from kungfu.elastic.checkpoints._file import Contents, DamagedError
from kungfu.elastic.checkpoints._lock import FolderLock
from kungfu.elastic.snapshots import Snapshot
from kungfu.native import KungFuError

logger = logging.getLogger("kungfu")

_NAME = re.compile(r"commit-([0-9]+)\.kungfu")
_TEMPORARY = re.compile(r"\.commit-[0-9]+\.kungfu\.[0-9a-f]{8}\.tmp")

# By real path. Within a process, a folder belongs to the State that named it last.
_owners: WeakValueDictionary[Path, "Folder"] = WeakValueDictionary()


class Folder:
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
        """The next start would take such a file in place of all that this job writes."""
        for number, path in self.files().items():
            # A rank that is now lost may have been one commit ahead of the survivors.
            if number > commit + 1:
                raise KungFuError(
                    f"The job is at commit {commit}, and has not loaded the newer checkpoint "
                    f"{path}. Start it again to resume from there, or move that file away."
                )

    def files(self) -> dict[int, Path]:
        """The checkpoints by number, newest first."""
        return _list(self.path)

    def write(self, number: int, snapshots: list[Snapshot]) -> None:
        # First, since what a killed writer left may take the room that this file needs.
        for path in self.path.iterdir():
            if _TEMPORARY.fullmatch(path.name):
                path.unlink(missing_ok=True)
        self._prune(number)
        _checkpoint_file.write(self.path / f"commit-{number:010}.kungfu", number, snapshots)
        self._prune(number)

    def _prune(self, newest: int) -> None:
        for path in [path for n, path in self.files().items() if n <= newest][self._keep :]:
            path.unlink(missing_ok=True)


def _list(folder: Path) -> dict[int, Path]:
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))


def read_newest(folder: Path) -> Contents:
    damages: list[str] = []
    for path in (files := _list(folder)).values():
        try:
            found = _checkpoint_file.read(path)
        except DamagedError as error:
            damages.append(str(error))
            continue
        except FileNotFoundError:
            if _list(folder) == files:
                raise
            return read_newest(folder)  # A live job has replaced it with a newer one.
        for damage in damages:
            warn_of(damage, path)
        return found
    if damages:
        raise none_is_whole(damages)
    raise FileNotFoundError(f"{folder} holds no checkpoint, which would be a commit-N.kungfu")


def set_aside(damaged: Path) -> None:
    """Keeps a damaged file from being counted among the ones to keep."""
    with suppress(FileNotFoundError):  # Every rank that shares the folder has found it.
        damaged.replace(damaged.with_name(f"{damaged.name}.damaged"))


def warn_of(damage: str, fallback: object) -> None:
    logger.warning("A checkpoint is damaged: %s. Falling back to %s.", damage, fallback)


def none_is_whole(damages: list[str]) -> KungFuError:
    return KungFuError(
        f"Every checkpoint is damaged: {'; '.join(damages)}. Put back a good copy, or move them "
        "away to start afresh."
    )
