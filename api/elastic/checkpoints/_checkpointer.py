"""A job's checkpoints: when one is due, and how the ranks together write one or resume from one.

A checkpoint stays due on every rank until all have heard how its write ended. So if the writer is
lost, the next rank 0 repeats it. Whatever goes wrong on one rank is raised on all.
"""

import logging
import os
import secrets
import time
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from kungfu import Group
from kungfu.collective import MismatchError
from kungfu.collective.arguments import check_count
from kungfu.elastic.checkpoints import _file as _checkpoint_file
from kungfu.elastic.checkpoints import _folder
from kungfu.elastic.checkpoints._file import Contents, DamagedError
from kungfu.elastic.checkpoints._newest import KnownCheckpoint
from kungfu.elastic.checkpoints._options import LoadOptions
from kungfu.elastic.snapshots import Snapshot
from kungfu.native import KungFuError

logger = logging.getLogger("kungfu")

T = TypeVar("T")

_DEFAULT_SECONDS = 600
_MOST_FAILURES = 3


class Due(IntEnum):
    NO = 0
    PERIODIC = 1  # may fail, if a later one succeeds
    REQUIRED = 2


class Standing(NamedTuple):
    """What a rank tells the others of its checkpoints when a membership begins."""

    job: int
    due: Due
    failures: int
    has_entered: bool


class Loaded(NamedTuple):
    """The file that `load_checkpoint` read."""

    number: int
    path: Path


class Checkpoints:
    def __init__(
        self,
        folder: str | os.PathLike[str],
        commits: int | None,
        seconds: float | None,
        keep: int,
        options: LoadOptions,
    ) -> None:
        self._commits = commits if commits is None else check_count(commits, "commits", 1)
        if not (seconds is None or (isinstance(seconds, int | float) and seconds > 0)):
            raise ValueError(f"seconds must be a positive number, not {seconds!r}")
        self._seconds = _DEFAULT_SECONDS if seconds is None and commits is None else seconds
        self.options, self.due, self._last_time = options, Due.NO, time.monotonic()
        self.failures = 0  # of periodic writes, since the last that succeeded
        self.error: OSError | None = None  # the last that a write raised on every rank
        self._has_entered = False
        self.known = KnownCheckpoint(Path(folder).expanduser().absolute())
        with self.known.looking():
            self._folder = _folder.Folder(self.known.folder, check_count(keep, "keep", 1))
            self.known.note(max(self._folder.files(), default=-1))
        self._job = self.known.job or secrets.randbits(48) + 1

    @property
    def standing(self) -> Standing:
        return Standing(self._job, self.due, self.failures, self._has_entered)

    def note_commit(self, number: int, is_wanted: bool) -> None:
        """Every rank keeps time, since any may become the writer."""
        is_late = self._seconds is not None and time.monotonic() - self._last_time >= self._seconds
        if is_wanted:
            self.due = Due.REQUIRED
        elif is_late or (self._commits is not None and number % self._commits == 0):
            self.due = max(self.due, Due.PERIODIC)

    def enter(self, group: Group, standings: list[Standing], commit: int | None) -> None:
        """Begins a membership, at `commit` or, with None, before the job has resumed."""
        self._job = standings[0].job
        self.due = max(each.due for each in standings)
        self.failures = max(each.failures for each in standings)
        if commit is None:
            _on_all_ranks(group, partial(self._folder.lock, self._job))
        elif self._has_entered and not all(each.has_entered for each in standings):
            _on_all_ranks(group, _do_nothing)
        elif not self._has_entered:
            # Alone, since a joiner in another job's folder is no reason to end this one.
            self._folder.lock(self._job)
            _on_all_ranks(group, partial(self._folder.refuse_newer, commit))
        self._has_entered = True
        self.known.renew()

    def resume(
        self, group: Group, adopt: Callable[[Contents, LoadOptions], None], loaded: Loaded | None
    ) -> tuple[int, int] | None:
        """Has one rank `adopt` the newest whole checkpoint. Returns that rank, and the number.

        Hosts may have a folder each, and rank 0 may have been on any of them.
        """
        listings = _on_all_ranks(group, self._folder.files)
        offers = sorted((-number, rank) for rank, own in enumerate(listings) for number in own)
        _on_all_ranks(group, partial(self.known.check, -offers[0][0] if offers else -1))
        damages: dict[tuple[int, Path], str] = {}
        for negated, rank in offers:
            path = listings[rank][-negated]
            load = partial(self._load, path, adopt, loaded)
            if (damage := _on_one_rank(group, rank, load)) is None:
                self.known.note(-negated, is_fallback=bool(damages))
                _on_all_ranks(group, partial(_set_aside, damages, group.rank(), path))
                return rank, -negated
            damages[rank, path] = damage
        if damages:
            raise _folder.none_is_whole(list(dict.fromkeys(damages.values())))
        if group.rank() == 0 and loaded is None:
            logger.warning("No checkpoint is in %s: starting afresh.", self._folder.path)
        return None

    def save(self, group: Group | None, number: int, snapshots: list[Snapshot]) -> None:
        """Rank 0 writes what is due. With no `group`, this process does."""
        write = partial(self._write, number, snapshots)
        try:
            write() if group is None else _on_one_rank(group, 0, write)
        except OSError as error:
            self._note_failure(error, is_writer=group is None or group.rank() == 0)
        else:
            self._note_end(0)

    def _load(
        self, path: Path, adopt: Callable[[Contents, LoadOptions], None], loaded: Loaded | None
    ) -> str | None:
        """Returns what is wrong with the file, if it is damaged."""
        try:
            contents = _checkpoint_file.read(path)
        except DamagedError as error:
            return str(error)
        is_ours = loaded is not None and loaded.path.parent == path.parent.resolve()
        if loaded is not None and is_ours and loaded.number < contents.number:
            raise ValueError(
                f"load_checkpoint() read {loaded.path}, but checkpoint_to() resumes from the newer "
                f"{path}. To go back, move the newer ones away, or write to another folder."
            )
        adopt(contents, self.options)
        instead = f", in place of {loaded.path}" if loaded is not None and not is_ours else ""
        logger.warning("Resumed from %s%s.", path, instead)
        return None

    def _write(self, number: int, snapshots: list[Snapshot]) -> None:
        self._folder.lock(self._job)
        self._folder.refuse_newer(number)
        self._folder.write(number, snapshots)
        self.known.note(number)

    def _note_failure(self, error: OSError, is_writer: bool) -> None:
        folder, failures = self._folder.path, self.failures + 1
        if self.due is Due.REQUIRED or failures >= _MOST_FAILURES:
            self._note_end(0)
            times = f", {failures} times in a row" * (failures > 1)
            message = f"Cannot write a checkpoint to {folder}{times}: {error.strerror or error}"
            self.error = OSError(error.errno, message)
            raise self.error from error
        self._note_end(failures)
        if is_writer:
            logger.warning(
                "Cannot write a checkpoint to %s: %s. The job ends if %d in a row fail.",
                *(folder, error, _MOST_FAILURES),
            )

    def _note_end(self, failures: int) -> None:
        # From the end, or a write that takes longer than the interval would follow every step.
        self.due, self.failures, self._last_time = Due.NO, failures, time.monotonic()


def all_or_none(standings: list[Standing | None]) -> list[Standing]:
    if any(standings) and not all(standings):
        caller = next(rank for rank, standing in enumerate(standings) if standing)
        raise MismatchError(
            f"Rank {caller} has called checkpoint_to(), but rank {standings.index(None)} has not.\n"
            "Every rank must call it, since any may become the one that writes."
        )
    return [standing for standing in standings if standing]


def _set_aside(damages: dict[tuple[int, Path], str], rank: int, fallback: Path) -> None:
    for (finder, path), damage in damages.items():
        if finder == rank:
            _folder.set_aside(path)
            _folder.warn_of(damage, fallback)


def _on_one_rank(group: Group, rank: int, action: Callable[[], T]) -> T | None:
    return _on_all_ranks(group, action if rank == group.rank() else _do_nothing)[rank]


def _do_nothing() -> None:
    pass


def _on_all_ranks(group: Group, action: Callable[[], T]) -> list[T]:
    """Every rank's result of `action`. If it raises on any, every rank raises that."""
    try:
        result = action()
    except (KungFuError, OSError, ValueError) as error:
        group.all_gather_object((None, error))
        raise
    outcomes = group.all_gather_object((result, None))
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            failure.add_note(f"That happened on rank {rank}.")
            raise failure
    return [each for each, _ in outcomes]
