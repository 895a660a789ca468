"""A folder of checkpoints: when to add one, which to delete, and which to resume from."""

import logging
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from kungfu import Group
from kungfu.elastic import _checkpoint_file
from kungfu.elastic._checkpoint_file import Contents, DamagedError
from kungfu.elastic._checks import check_integer
from kungfu.elastic._snapshot import Snapshot
from kungfu.native import KungFuError

logger = logging.getLogger("kungfu")

_NAME = re.compile(r"commit-([0-9]+)\.kungfu")
_TEMPORARY = re.compile(r"\.commit-([0-9]+)\.kungfu\.[0-9a-f]{8}\.tmp")
_DEFAULT_SECONDS = 600


class Checkpoints:
    def __init__(
        self,
        folder: str | os.PathLike[str],
        commits: int | None,
        seconds: float | None,
        keep: int,
        allow_pickle: bool,
    ) -> None:
        self._commits = commits if commits is None else check_integer(commits, "commits", 1)
        if not (seconds is None or (isinstance(seconds, int | float) and seconds > 0)):
            raise ValueError(f"seconds must be a positive number, not {seconds!r}")
        self._seconds = _DEFAULT_SECONDS if seconds is None and commits is None else seconds
        self._keep, self.allow_pickle = check_integer(keep, "keep", 1), allow_pickle
        self.folder = Path(folder).expanduser().absolute()
        self.is_due, self._last_time = False, time.monotonic()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            message = f"{error.strerror}. Checkpoints need a folder that can be written"
            raise OSError(error.errno, message, str(self.folder)) from None

    def note_commit(self, number: int, is_wanted: bool) -> None:
        """Every rank keeps time, since any may become the writer."""
        now = time.monotonic()
        is_late = self._seconds is not None and now - self._last_time >= self._seconds
        if is_wanted or is_late or (self._commits is not None and number % self._commits == 0):
            self.is_due, self._last_time = True, now

    def write(self, number: int, snapshots: list[Snapshot]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        _checkpoint_file.write(self.folder / f"commit-{number:010}.kungfu", number, snapshots)
        # Otherwise a write that takes longer than the interval would follow every step.
        self._last_time = time.monotonic()
        ours = [path for other, path in newest_first(self.folder) if other <= number]
        stale = [path for other, path in newest_first(self.folder, _TEMPORARY) if other <= number]
        for path in (*ours[self._keep :], *stale):
            path.unlink(missing_ok=True)


def newest_first(folder: Path, name: re.Pattern[str] = _NAME) -> list[tuple[int, Path]]:
    matches = ((name.fullmatch(path.name), path) for path in folder.iterdir())
    return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)


def _warn_of(damage: str, fallback: object) -> None:
    logger.warning("A checkpoint is damaged: %s. Falling back to %s.", damage, fallback)


def _none_is_whole(damages: list[str]) -> KungFuError:
    return KungFuError(
        f"Every checkpoint is damaged: {'; '.join(damages)}. Put back a good copy, or move them "
        "away to start afresh."
    )


def read_newest(folder: Path) -> Contents:
    damages: list[str] = []
    for _, path in newest_first(folder):
        try:
            found = _checkpoint_file.read(path)
        except DamagedError as error:
            damages.append(str(error))
            continue
        for damage in damages:
            _warn_of(damage, path)
        return found
    if damages:
        raise _none_is_whole(damages)
    raise FileNotFoundError(f"{folder} holds no checkpoint, which would be a commit-N.kungfu")


def find_newest(folder: Path | None, group: Group) -> tuple[int, int, Contents | None] | None:
    """Who has read the job's newest whole checkpoint, its number, and on that rank its contents.

    Hosts may have a folder each, and rank 0 may have been on any of them.
    """
    own = {} if folder is None else dict(newest_first(folder))
    lists = group.all_gather_object(list(own))
    offers = sorted((-number, rank) for rank, numbers in enumerate(lists) for number in numbers)
    damages: dict[str, tuple[int, Path]] = {}
    for negated, rank in offers:
        contents, outcome = None, None
        if rank == group.rank():
            try:
                contents = _checkpoint_file.read(own[-negated])
            except (KungFuError, OSError) as error:
                outcome = isinstance(error, DamagedError), str(error), own[-negated]
        outcome = group.broadcast_object(outcome, root=rank)
        if outcome is None:
            for damage, (finder, path) in damages.items():
                if finder == group.rank():
                    _warn_of(damage, f"commit {-negated}")
                    # Set aside, so that it is not counted among the ones to keep.
                    with suppress(OSError):
                        path.replace(path.with_name(f"{path.name}.damaged"))
            return rank, -negated, contents
        is_damage, reason, path = outcome
        if not is_damage:
            raise KungFuError(f"rank {rank} cannot resume: {reason}")
        damages.setdefault(reason, (rank, path))
    if damages:
        raise _none_is_whole(list(damages))
    return None


def refuse_pickles(pickled: dict[str, str], where: str) -> None:
    for name, kind in pickled.items():
        raise ValueError(
            f"The field {name!r} of {where} holds a {kind}, which only pickle can store. Loading "
            "a pickle can run any code. Pass allow_pickle=True if you trust all who can write "
            "the checkpoints, or give the object state_dict() and load_state_dict()."
        )
