"""What a job needs in order to go on: rolled back after a crash, and handed to ranks that join."""

import logging
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kungfu import Group, KungFuError, rank
from kungfu.elastic._checkpoints._checkpointer import Checkpointer, LoadedCheckpoint, PendingWrite
from kungfu.elastic._checkpoints._file import read_file
from kungfu.elastic._checkpoints._folder import read_newest
from kungfu.elastic._data._source import check_before_commit
from kungfu.elastic._field_checks import LoadOptions, SyncReport, check_all_or_none, refuse_pickles
from kungfu.elastic._snapshots._initial_values import InitialValues
from kungfu.elastic._snapshots._loading._rebuilding import load_snapshot
from kungfu.elastic._snapshots._loading._stale import StaleObject
from kungfu.elastic._snapshots._outline import FlatFields
from kungfu.elastic._snapshots._snapshot import Snapshot, SnapshotSet

logger = logging.getLogger("kungfu")


class PerRank:
    """Marks a field that differs between ranks: `State(rng=PerRank(rng))`.

    Each rank rolls back its own. A new rank keeps the value that it made, or with `inherit`
    starts from a copy of a survivor's.
    """

    def __init__(self, value: Any, *, inherit: bool = False) -> None:
        self.value, self.inherit = value, inherit


class State:
    """The values that training needs in order to go on. Its attributes are its fields.

    Names that start with an underscore are no fields. The methods that `run` and subclasses use
    have one too, as a named tuple's do, so that they take no name away from the fields.
    """

    def __init__(self, /, **fields: Any) -> None:
        self._per_rank: dict[str, bool] = {}  # whether a joiner inherits it
        self._initial = InitialValues()
        self._stale: list[StaleObject] = []
        # A commit fills the spare while the last stands whole, and then swaps the two.
        self._last, self._spare = SnapshotSet(self._initial), SnapshotSet(self._initial)
        self._declared: set[str] = set()  # the fields that the constructor got
        self._from_files: set[str] = set()  # those that only a checkpoint brought
        self._loaded: LoadedCheckpoint | None = None
        self._has_synced = False
        self._is_continuing = False  # from an earlier membership, and not from the job's start
        self._callbacks: list[Callable[[], Any]] = []
        self._checkpointer: Checkpointer | None = None
        self._resume_options = LoadOptions.of(False, ())
        # Set by `run`.
        self._before_commit: Callable[[], Any] | None = None
        self._after_commit: Callable[[], Any] | None = None
        self._add_fields(fields)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and callable(getattr(type(self), name, None)):
            raise ValueError(f"{name!r} is a method of State. Give the field another name.")
        if isinstance(value, PerRank):
            self._per_rank[name], value = bool(value.inherit), value.value
        super().__setattr__(name, value)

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
        self._take_snapshot()
        if checkpointer is not None:
            if not self._resume_options.allow_pickle:
                refuse_pickles(self._last.pickled)
            checkpointer.note_commit(self._commit_number, checkpoint)
        if self._after_commit is not None:
            self._after_commit()
        elif checkpointer is not None and checkpointer.pending:
            self._write_outside_run(checkpointer)
        for step in early_steps:
            step.note_early_commit()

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
        self._checkpointer = Checkpointer(folder, commits, seconds, keep)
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
        path, commit = read_newest(path) if path.is_dir() else (path, read_file(path))
        self._note_initial_values()
        self._adopt(path, commit, options, is_training=False)
        self._loaded = LoadedCheckpoint(commit.number, path.resolve())

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], Any]]) -> None:
        """Has every rank call each, with no arguments, once a new membership has its state."""
        callbacks = list(callbacks)
        for callback in callbacks:
            if not callable(callback):
                raise TypeError(f"a reset callback must be callable, not {callback!r}")
        self._callbacks += callbacks

    @property
    def _commit_number(self) -> int:
        """The number of the last commit, or -1 before the first."""
        return self._last.number

    def _add_fields(self, fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            if name.startswith("_"):
                raise ValueError(f"a field's name cannot start with an underscore: {name!r}")
            setattr(self, name, value)
            self._declared.add(name)
            FlatFields({name: getattr(self, name)})  # Raises for what no snapshot can hold.

    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _stored_fields(self) -> dict[str, Any]:
        """The fields that a checkpoint holds, and that a joiner gets."""
        return {name: x for name, x in self._fields().items() if self._per_rank.get(name, True)}

    def _note_initial_values(self) -> None:
        """Notes the fields' objects. Call it before training, when all processes have the same."""
        self._initial.note(FlatFields(self._fields()))

    def _prepare_commit(self) -> None:
        """Lets each object get ready for a snapshot, or refuse it. That may take a collective."""
        if self._before_commit is not None:
            self._before_commit()
        if self._commit_number < 0:
            self._take_snapshot(-1)  # It finds the objects.
        for adapter in self._last.adapters:
            adapter.on_commit()

    def _take_snapshot(self, number: int | None = None) -> None:
        """Copies the fields, as the next commit or as the one of `number`."""
        self._stale[:] = [each for each in self._stale if each.check()]
        last, spare = self._last, self._spare
        spare.take(self._fields(), self._per_rank)
        spare.number = max(last.number, 0) + 1 if number is None else number
        vars(self).update(_last=spare, _spare=last)  # In one step, which no signal can split.
        last.release()

    def _roll_back(self) -> None:
        """Puts the fields back as they were at the last commit."""
        if self._commit_number < 0:
            return
        for adapter in self._last.adapters:
            adapter.on_rollback()
        self._roll_back_to(self._last)

    def _roll_back_to(self, commit: SnapshotSet) -> None:
        for name in set(self._fields()).difference(*(each.outlines for each in commit.snapshots)):
            delattr(self, name)
        for snapshot in commit.snapshots:
            self._load(snapshot)

    def _load(self, snapshot: Snapshot, **options: bool) -> None:
        values = load_snapshot(snapshot, self._fields(), self._initial, self._stale, **options)
        vars(self).update(values)

    def _sync(self, group: Group, source: int) -> None:
        """Gives every rank the source's present values, which become its last commit.

        After a loss, `run` has rolled them back first.
        """
        reports: list[SyncReport] = group.all_gather_object(self._sync_report())
        has_synced, number = reports[source].has_synced, max(reports[source].commit, 0)
        statuses = check_all_or_none([each.checkpointer for each in reports])
        if not self._has_synced:
            self._note_initial_values()
            for name in reports[group.rank()].match(reports[source], source):
                delattr(self, name)
        if self._checkpointer is not None:
            self._checkpointer.begin_membership(group, statuses, number if has_synced else None)
        if not has_synced:
            resumed = self._resume(group, [each.loaded for each in reports])
            source, number = resumed or (source, number)
        if group.rank() == source:
            self._take_snapshot(number)
        if group.size() > 1:
            self._hand_over(group, source, number, not all(each.has_synced for each in reports))
        self._has_synced, self._is_continuing = True, has_synced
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
        if loaded is None:
            return None
        if group.rank() == 0:
            logger.warning("Resumed from %s, which load_checkpoint() read.", loaded.path)
        return loads.index(loaded), 0

    def _hand_over(self, group: Group, source: int, number: int, has_joiners: bool) -> None:
        """Broadcasts the source's last commit, which the other ranks load."""
        is_source = group.rank() == source
        shared, inherited = (self._last if is_source else self._spare).stored
        self._per_rank |= group.broadcast_object(self._per_rank, root=source)
        shared.broadcast(group, source)
        if has_joiners:
            inherited.broadcast(group, source)
        if is_source:
            return
        self._load(shared, is_lagging=self._has_synced and number != self._commit_number)
        if not self._has_synced:
            self._load(inherited)
        # Taken anew, so that a rollback finds this rank's own objects.
        self._take_snapshot(number)

    def _on_new_membership(self) -> None:
        for adapter in self._last.adapters:
            adapter.on_new_membership()
        self._call_reset_callbacks()

    def _call_reset_callbacks(self) -> None:
        for callback in self._callbacks:
            callback()

    def _adopt(
        self, path: Path, commit: SnapshotSet, options: LoadOptions, *, is_training: bool = True
    ) -> None:
        """Loads the whole file, or raises and leaves the State as it was."""
        before, stored = self._fields().keys(), self._stored_fields().keys()
        options.check(path, commit, stored - self._from_files)
        self._spare.take(self._fields(), self._per_rank)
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
            self._roll_back_to(self._spare)
            raise
        finally:
            self._spare.release()
        self._from_files |= self._fields().keys() - before
        self._per_rank |= dict.fromkeys(commit.inherited.outlines.keys() - before, True)

    def _write_checkpoint(self, group: Group | None, pending: PendingWrite) -> None:
        if self._checkpointer is not None and self._has_synced:
            self._checkpointer.save(group, self._last, pending)

    def _write_outside_run(self, checkpointer: Checkpointer) -> None:
        checkpointer.pending = PendingWrite.NONE
        if not self._has_synced:
            raise KungFuError(
                "A checkpoint is due, but this State has not resumed from its folder, and would "
                "overwrite what is there. Train in a function that kf.elastic.run wraps."
            )
        if rank() == 0:
            # Out here, nothing would repeat it.
            self._write_checkpoint(None, PendingWrite.REQUIRED)
