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
from typing import NamedTuple

from kungfu import Group
from kungfu.collective.arguments import check_count
from kungfu.elastic._checkpoints._file import DamagedCheckpointError, read_file
from kungfu.elastic._checkpoints._folder import (
    CheckpointFolder,
    fall_back,
    list_files,
    refuse_if_damaged,
)
from kungfu.elastic._checkpoints._newest import NewestCheckpoint
from kungfu.elastic._checkpoints._together import CheckpointWrite, on_all_ranks, read_shards
from kungfu.elastic._shards._bound import label_of
from kungfu.elastic._shards._store import ShardStore
from kungfu.elastic._snapshots._snapshot import SnapshotSet

logger = logging.getLogger("kungfu")

_Adopt = Callable[[Path, SnapshotSet], None]

_DEFAULT_SECONDS = 600
_MOST_FAILURES = 3


class PendingWrite(IntEnum):
    """Whether the last commit is to be written, and what a failure then means."""

    NONE = 0
    PERIODIC = 1  # may fail, if a later one succeeds
    REQUIRED = 2


class CheckpointerStatus(NamedTuple):
    """What a rank tells the others of its checkpoints when a membership begins."""

    job: int
    pending: PendingWrite
    failures: int
    has_begun: bool


class LoadedCheckpoint(NamedTuple):
    """The file that `load_checkpoint` read."""

    number: int
    path: Path


class Checkpointer:
    """One State's checkpoints, on one rank."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        commits: int | None,
        seconds: float | None,
        keep: int,
        shards: ShardStore,
    ) -> None:
        self._commits = commits if commits is None else check_count(commits, "commits")
        if not (seconds is None or (isinstance(seconds, int | float) and seconds > 0)):
            raise ValueError(f"seconds must be a positive number, not {seconds!r}")
        self._seconds = _DEFAULT_SECONDS if seconds is None and commits is None else seconds
        self.pending, self._last_time = PendingWrite.NONE, time.monotonic()
        self._shards, self._written = shards, -1
        self._write: CheckpointWrite | None = None
        self._unconfirmed = PendingWrite.NONE  # a write has begun, and not all have heard its end
        self.failures = 0  # of periodic writes, since the last that succeeded
        self.error: OSError | None = None  # the last that a write raised on every rank
        self._has_begun = False  # its first membership
        self.newest = NewestCheckpoint(Path(folder).expanduser().absolute())
        worker = self.newest.worker
        try:
            self._folder = CheckpointFolder(self.newest.folder, check_count(keep, "keep"))
            self.newest.note(max(list_files(self._folder.path), default=-1))
        except OSError as error:
            if worker is not None:  # Its folder may hold the newest.
                worker.report_error(error, is_fatal=True)
            raise
        # All workers of an elastic job have the same, whenever they start.
        self._job = 1 + (int(worker.member.record.token, 16) if worker else secrets.randbits(48))

    @property
    def status(self) -> CheckpointerStatus:
        pending = max(self.pending, self._unconfirmed)
        return CheckpointerStatus(self._job, pending, self.failures, self._has_begun)

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def is_writing(self) -> bool:
        return self._write is not None and not self._write.future.done()

    def note_commit(self, number: int, is_wanted: bool) -> None:
        """Marks a write as pending if it is due. Every rank does, since any may become rank 0."""
        is_late = self._seconds is not None and time.monotonic() - self._last_time >= self._seconds
        is_late &= self._write is None
        if is_wanted:
            self.pending = PendingWrite.REQUIRED
        elif is_late or (self._commits is not None and number % self._commits == 0):
            self.pending = max(self.pending, PendingWrite.PERIODIC)

    def begin_membership(
        self, group: Group, statuses: list[CheckpointerStatus], commit: int | None
    ) -> None:
        """Agrees on what is pending, and locks the folder. `commit` is None before resuming."""
        self._job = statuses[0].job
        self.wait()
        self.pending = max(each.pending for each in statuses)
        self.failures = max(each.failures for each in statuses)
        if commit is None:
            on_all_ranks(group, partial(self._folder.lock, self._job))
        elif not all(each.has_begun for each in statuses):
            if not self._has_begun:
                # Alone, since a joiner in another job's folder is no reason to end this one.
                self._folder.lock(self._job)
            on_all_ranks(group, partial(self._folder.refuse_newer, commit), not self._has_begun)
        self._has_begun = True
        self.newest.renew()

    def resume(
        self, group: Group, adopt: _Adopt, loaded: LoadedCheckpoint | None
    ) -> tuple[int, int] | None:
        """Has one rank `adopt` the newest whole checkpoint. Returns that rank, and the number.

        Hosts may have a folder each, and rank 0 may have been on any of them.
        """
        listings = on_all_ranks(group, partial(list_files, self._folder.path))
        offers = sorted((-number, rank) for rank, own in enumerate(listings) for number in own)
        on_all_ranks(group, partial(self.newest.check, -offers[0][0] if offers else -1))
        damages: dict[tuple[int, Path], str] = {}
        for negated, rank in offers:
            path = listings[rank][-negated]
            try:
                self._load(group, rank, path, adopt, loaded)
            except DamagedCheckpointError as error:
                damages[rank, path] = str(error)
                continue
            self.newest.note(-negated, is_fallback=bool(damages))
            own = {file: x for (finder, file), x in damages.items() if finder == group.rank()}
            on_all_ranks(group, partial(fall_back, own, path, set_aside=True))
            self._written = -negated
            return rank, -negated
        refuse_if_damaged(damages.values())
        return None

    def save(self, group: Group | None, commit: SnapshotSet, pending: PendingWrite) -> None:
        """Writes `commit` if that is pending, or `pending` makes it so.

        Rank 0 does, or with no `group`, this process. A group's periodic write goes on in the
        background, until `finish`.
        """
        self.pending = max(self.pending, pending)
        if not self.pending:
            return
        if (label := label_of(commit)) is not None and group is None:
            if self._written == commit.number:
                return
            raise OSError("The workers have left before they could write their shards together.")
        if group is not None:
            self.finish(group)
        self.wait()
        self._unconfirmed, self.pending = self.pending, PendingWrite.NONE
        self._write = CheckpointWrite(self._folder, self._job, group, commit, label, self._shards)
        if self._unconfirmed is PendingWrite.REQUIRED or group is None:
            self.finish(group)

    def finish(self, group: Group | None) -> None:
        """Waits for the open write, if any, and has every rank hear how it ended."""
        if (write := self._write) is None:
            return
        write.await_shards(group)
        self.wait()
        is_writer = group is None or group.rank() == 0
        try:
            write.complete(group)
        except OSError as error:
            self._note_failure(error, is_writer)
        else:
            self._written = write.number
            self._note_end(0)
            if is_writer:
                self.newest.note(write.number)

    def wait(self) -> None:
        """Waits for this rank's part of the open write. Without `finish`, it stays due."""
        if self._write is not None:
            self._write.future.exception()
            self._write = None

    def _load(
        self, group: Group, rank: int, path: Path, adopt: _Adopt, loaded: LoadedCheckpoint | None
    ) -> None:
        """Has `rank` adopt a file, and the ranks open its shards. All raise if any is damaged."""
        commits: list[SnapshotSet] = []

        def read() -> tuple[int, str | None]:
            commits.append(commit := read_file(path))
            return commit.number, label_of(commit)

        number, label = on_all_ranks(group, read, rank == group.rank())[rank]
        is_ours = loaded is not None and loaded.path.parent == path.parent.resolve()
        if loaded is not None and is_ours and loaded.number < number:
            raise ValueError(
                f"load_checkpoint() read {loaded.path}, but checkpoint_to() resumes from the newer "
                f"{path}. To go back, move the newer ones away, or write to another folder."
            )
        self._shards.held |= read_shards(group, self._folder.path, number, label)
        on_all_ranks(group, lambda: adopt(path, commits[0]), rank == group.rank())
        if rank == group.rank():
            instead = f", in place of {loaded.path}" if loaded is not None and not is_ours else ""
            logger.warning("Resumed from %s%s.", path, instead)

    def _note_failure(self, error: OSError, is_writer: bool) -> None:
        folder, failures = self._folder.path, self.failures + 1
        if self._unconfirmed is PendingWrite.REQUIRED or failures >= _MOST_FAILURES:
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
        self._last_time = time.monotonic()
        self._unconfirmed, self.failures = PendingWrite.NONE, failures
