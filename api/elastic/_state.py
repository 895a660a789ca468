"""What a job needs in order to go on: rolled back after a crash, and handed to ranks that join."""

import logging
import os
from collections.abc import Callable, Iterable, Set
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kungfu import Group, KungFuError, rank
from kungfu._core import join_world
from kungfu.collective.engine import finish_gpu_calls
from kungfu.elastic._checkpoints._checkpointer import Checkpointer, LoadedCheckpoint, PendingWrite
from kungfu.elastic._checkpoints._folder import read_newest
from kungfu.elastic._checkpoints._together import read_whole
from kungfu.elastic._data._source import check_before_commit
from kungfu.elastic._field_checks import LoadOptions, SyncReport, check_all_or_none, refuse_pickles
from kungfu.elastic._fields import Fields
from kungfu.elastic._shards._bound import TREES, label_of, refuse_ordinary_fields
from kungfu.elastic._snapshots._outline import FlatFields
from kungfu.elastic._snapshots._snapshot import SnapshotSet, flatten

logger = logging.getLogger("kungfu")


class State(Fields):
    """The values that training needs in order to go on. Its attributes are its fields.

    Names that start with an underscore are no fields. The methods that `run` and subclasses use
    have one too, as a named tuple's do, so that they take no name away from the fields.
    """

    _gpu_world: Group | None = None  # Set by `run`, in an elastic job that may use GPUs.

    def __init__(self, /, **fields: Any) -> None:
        super().__init__()
        self._from_files: set[str] = set()  # those that only a checkpoint brought
        self._loaded: LoadedCheckpoint | None = None
        self._is_continuing = False  # from an earlier membership, and not from the job's start
        self._callbacks: list[Callable[[], Any]] = []
        self._checkpointer: Checkpointer | None = None
        self._resume_options = LoadOptions.of(False, ())
        # Set by `run`.
        self._before_commit: Callable[[], Any] | None = None
        self._after_commit: Callable[[], Any] | None = None
        self._add_fields(fields)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __repr__(self) -> str:
        return f"<State of {', '.join(self._fields()) or 'no fields'}>"

    def commit(self, *, checkpoint: bool = False) -> None:
        """Marks the point to which a crash rolls back. Planned changes happen here.

        Every rank calls it after the same steps. `checkpoint` writes one even if none is due.
        """
        checkpointer = self._checkpointer
        if checkpoint and checkpointer is None:
            raise ValueError("commit(checkpoint=True) needs a folder. Call checkpoint_to() first.")
        is_resumable = checkpointer is not None or self._after_commit is not None
        early_steps = check_before_commit(self._fields, is_resumable)
        self._prepare_commit()
        self._confirm_gpu_calls()
        self._take_commit()
        if checkpointer is not None:
            if not self._resume_options.allow_pickle:
                refuse_pickles(self._last.pickled)
            checkpointer.note_commit(self._commit_number, checkpoint)
        if self._after_commit is not None:
            self._after_commit()
        elif checkpointer is not None:
            self._write_outside_run(checkpointer)
        for step in early_steps:
            step.note_early_commit()

    def bind(self, /, **objects: Any) -> None:
        """Makes fields of objects that the training function has built, such as sharded ones.

        It fills them from the last commit or checkpoint, if that has them. Every rank calls it.
        """
        for name in objects:
            self._check_name(name)
        self._bound.bind(vars(self), objects, self._has_synced)

    def checkpoint_to(
        self,
        folder: str | os.PathLike[str],
        *,
        commits: int | None = None,
        seconds: float | None = None,
        keep: int = 3,
        allow_pickle: bool = False,
        new_fields: Iterable[str] = (),
    ) -> None:
        """Makes `run` resume from `folder`, and rank 0 write there at an interval.

        With no `commits` or `seconds`, that is 10 minutes. Every rank calls this, before `run`.
        `new_fields` names the fields that a checkpoint may lack, and that then keep their values.
        """
        if self._has_synced:
            raise KungFuError(
                "checkpoint_to() comes too late to resume. Call it before the function that "
                "kf.elastic.run wraps."
            )
        options = LoadOptions.of(allow_pickle, new_fields)
        if not allow_pickle:
            refuse_pickles(FlatFields(self._stored_fields()).pickled)
        self._checkpointer = Checkpointer(folder, commits, seconds, keep, self._bound.store)
        self._resume_options = options

    def load_checkpoint(
        self,
        path: str | os.PathLike[str],
        *,
        allow_pickle: bool = False,
        new_fields: Iterable[str] = (),
    ) -> None:
        """Loads a file, or a folder's newest whole one. It talks to no other rank."""
        path, options = Path(path).expanduser(), LoadOptions.of(allow_pickle, new_fields)
        found = read_newest(path, read_whole) if path.is_dir() else (path, read_whole(path))
        path, (commit, shards) = found
        self._bound.unbind(vars(self))
        self._note_initial_values()
        self._adopt(path, commit, options, is_training=False)
        self._bound.store.held |= shards
        self._loaded = LoadedCheckpoint(commit.number, path.resolve())

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], Any]]) -> None:
        """Has every rank call each, with no arguments, once a new membership has its state."""
        callbacks = list(callbacks)
        for callback in callbacks:
            if not callable(callback):
                raise TypeError(f"a reset callback must be callable, not {callback!r}")
        self._callbacks += callbacks

    def _prepare_commit(self) -> None:
        """Lets each object get ready for a snapshot, or refuse it. That may take a collective."""
        if self._before_commit is not None:
            self._before_commit()
        if self._commit_number < 0:
            self._take_snapshot(-1)  # It finds the objects.
        for adapter in self._last.adapters:
            adapter.on_commit()

    def _confirm_gpu_calls(self) -> None:
        """Keeps the garbage of an aborted kernel, on any rank, from replacing the last commit."""
        finish_gpu_calls()
        if self._gpu_world is not None:
            self._gpu_world.barrier()

    def _take_commit(self) -> None:
        """Copies the fields and the bound objects, as the next commit."""
        if not (self._bound.names or TREES in vars(self)):
            return self._take_snapshot()
        with self._bound.committing(vars(self)):
            self._take_snapshot()

    def _prepare_sync(self, is_rolled_back: bool = False) -> int:
        """Takes a snapshot. Ranks need no hand-over if all return the same number."""
        self._bound.unbind(vars(self))
        self._take_snapshot(self._commit_number, self._last.snapshots if is_rolled_back else ())
        shared, report = self._last.shared, self._sync_report()
        facts = report.commit, report.checkpointer, sorted(self._per_rank.items())
        digest = blake2b(repr((facts, shared.checksums())).encode(), digest_size=7)
        digest.update(shared.header() if self._has_synced else os.urandom(8))
        return int.from_bytes(digest.digest())

    def _sync(
        self, group: Group, source: int, *, are_alike: bool | None = None, is_joiner: bool = False
    ) -> None:
        """Gives every rank the source's present values, which become its last commit.

        A caller of `_prepare_sync` passes `are_alike`. A joiner is no source until all of its
        values have arrived, so some may still be on their way.
        """
        if are_alike is None:
            self._bound.unbind(vars(self))
        own = self._sync_report()
        reports: list[SyncReport] = (
            [own] * group.size() if are_alike else group.all_gather_object(own)
        )
        has_synced, number = reports[source].has_synced, max(reports[source].commit, 0)
        statuses = check_all_or_none([each.checkpointer for each in reports])
        if not self._has_synced:
            self._note_initial_values()
            for name in reports[group.rank()].match(reports[source], source):
                delattr(self, name)
        if self._checkpointer is not None:
            self._checkpointer.begin_membership(group, statuses, number if has_synced else None)
        resumed = None if has_synced else self._resume(group, [each.loaded for each in reports])
        source, number = resumed or (source, number)
        # A newcomer may have deleted fields since it prepared.
        is_unchanged = are_alike is not None and not resumed
        if not (is_unchanged and self._has_synced):
            self._take_snapshot(self._commit_number, self._last.snapshots if is_unchanged else ())
        if not (are_alike and has_synced):
            self._hand_over(
                *(group, source, number),
                has_newcomers=not all(each.has_synced for each in reports),
                is_new=not self._has_synced,
                may_be_late=is_joiner and not self._has_synced,
            )
        self._has_synced, self._is_continuing = True, has_synced
        if not self._bound.protect(group, label_of(self._last)):
            self._go_back_to_checkpoint(group)
        self._write_checkpoint(group, PendingWrite.NONE)  # A lost rank 0 may have left one pending.

    def _sync_report(self) -> SyncReport:
        status = None if self._checkpointer is None else self._checkpointer.status
        needed = self._stored_fields().keys() - self._from_files
        names = self._declared, set(self._fields()), needed
        return SyncReport(self._has_synced, self._commit_number, self._loaded, status, *names)

    def _resume(self, group: Group, loads: list[LoadedCheckpoint | None]) -> tuple[int, int] | None:
        """Has one rank load the job's checkpoint, if any. Returns that rank and the commit."""
        checkpointer = self._checkpointer
        loaded = max(filter(None, loads), key=lambda each: each.number, default=None)
        adopt = partial(self._adopt, options=self._resume_options)
        if checkpointer is not None and (found := checkpointer.resume(group, adopt, loaded)):
            return found
        if group.rank() == 0 and loaded is not None:
            logger.warning("Resumed from %s, which load_checkpoint() read.", loaded.path)
        elif group.rank() == 0 and checkpointer is not None:
            logger.warning("No checkpoint is in %s: starting afresh.", checkpointer.path)
        return loaded and (loads.index(loaded), 0)

    def _go_back_to_checkpoint(self, group: Group) -> None:
        """For when a shard of the last commit is lost with all of its copies."""
        lost = f"The job has lost both copies of a shard of commit {self._commit_number}"
        if (checkpointer := self._checkpointer) is None:
            raise KungFuError(f"{lost}, so it fails. With checkpoint_to(), it would resume.")
        if group.rank() == 0:
            logger.warning("%s, so it goes back to its newest checkpoint.", lost)
        # Training has added these, perhaps since that was written.
        adopt = partial(
            self._adopt,
            options=self._resume_options,
            may_lack=self._fields().keys() - self._declared,
        )
        if (found := checkpointer.resume(group, adopt, None)) is None:
            raise KungFuError(f"{lost}, and no checkpoint is in {checkpointer.path}, so it fails.")
        self._take_snapshot(self._commit_number)
        self._hand_over(group, *found, has_newcomers=True, is_new=True)
        self._bound.protect(group, label_of(self._last))

    def _on_new_membership(self) -> None:
        for adapter in self._last.adapters:
            adapter.on_new_membership()
        self._call_reset_callbacks()

    def _call_reset_callbacks(self) -> None:
        for callback in self._callbacks:
            callback()

    def _adopt(
        self,
        path: Path,
        commit: SnapshotSet,
        options: LoadOptions,
        *,
        is_training: bool = True,
        may_lack: Set[str] = frozenset(),
    ) -> None:
        """Loads the whole file, or raises and leaves the State as it was."""
        before, stored = self._fields().keys(), self._stored_fields().keys()
        refuse_ordinary_fields(self._fields(), commit, path)
        options.check(path, commit, stored - self._from_files - may_lack)
        self._finish_hand_over()
        (undo := SnapshotSet(self._initial)).take(flatten(self._fields(), self._per_rank), -1)
        try:
            for snapshot in commit.stored:
                for name in before - stored:  # The script has since made these each rank's own.
                    snapshot.outlines.pop(name, None)
                self._load(
                    snapshot,
                    allow_pickle=options.allow_pickle,
                    is_training=is_training,
                    is_lagging=self._has_synced,
                )
        except Exception:
            self._roll_back_to(undo)
            raise
        self._drop_fields(may_lack, commit.shared)
        self._from_files |= self._fields().keys() - before
        self._per_rank |= dict.fromkeys(commit.inherited.outlines.keys() - before, True)

    def _write_checkpoint(self, group: Group | None, pending: PendingWrite) -> None:
        checkpointer = self._checkpointer
        if checkpointer is not None and self._has_synced and (pending or checkpointer.pending):
            if not self._last.is_whole:  # A loss has cut a hand-over short.
                self._take_snapshot(self._commit_number)
            checkpointer.save(group, self._last, pending)

    def _write_outside_run(self, checkpointer: Checkpointer) -> None:
        is_due, checkpointer.pending = bool(checkpointer.pending), PendingWrite.NONE
        if is_sharded := label_of(self._last) is not None:
            is_due = bool(join_world().all_reduce(is_due, op="max"))
        if not is_due:
            return
        if not self._has_synced:
            raise KungFuError(
                "A checkpoint is due, but this State has not resumed from its folder, and would "
                "overwrite what is there. Train in a function that kf.elastic.run wraps."
            )
        # Out here, nothing would repeat it.
        if is_sharded:
            self._write_checkpoint(join_world(), PendingWrite.REQUIRED)
        elif rank() == 0:
            self._write_checkpoint(None, PendingWrite.REQUIRED)
