"""What a job needs in order to go on: rolled back after a crash, and handed to ranks that join.

There are two sets of snapshots. One is written while the other stands complete, and a single
assignment exchanges them.
"""

import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kungfu import Group, KungFuError, rank
from kungfu.elastic.checkpoints import (
    Checkpoints,
    Due,
    FieldNames,
    Loaded,
    LoadOptions,
    Standing,
    all_or_none,
    read_newest,
    refuse_pickles,
)
from kungfu.elastic.checkpoints import _file as _checkpoint_file
from kungfu.elastic.data import checking_loops
from kungfu.elastic.snapshots import Kind, Originals, Outliner, Replaced, Snapshot, release_unused

logger = logging.getLogger("kungfu")


class PerRank:
    """Marks a field that differs between ranks: `State(rng=PerRank(rng))`.

    Each rank rolls back its own. A new rank keeps the value that it made, or with `inherit`
    starts from a copy of a survivor's.
    """

    def __init__(self, value: Any, *, inherit: bool = False) -> None:
        self.value, self.inherit = value, inherit


class Commit(NamedTuple):
    number: int
    shared: Snapshot
    inherited: Snapshot  # the per-rank fields that newcomers and checkpoints get
    own: Snapshot  # the other per-rank fields

    @property
    def snapshots(self) -> tuple[Snapshot, Snapshot, Snapshot]:
        return self[1:]

    def release(self) -> None:
        for snapshot in self.snapshots:
            snapshot.release()
        release_unused()


class _Facts(NamedTuple):
    """What a rank tells the others when a membership begins."""

    has_synced: bool
    commit: int
    names: FieldNames
    loaded: Loaded | None
    standing: Standing | None


class State:
    """Its attributes are its fields, but for those whose names start with an underscore."""

    def __init__(self, /, **fields: Any) -> None:
        self._per_rank: dict[str, bool] = {}  # whether a newcomer inherits it
        self._last = Commit(-1, Snapshot(), Snapshot(), Snapshot())
        self._spare = Commit(-1, Snapshot(), Snapshot(), Snapshot())
        self._originals, self._replaced = Originals(), Replaced()
        self._declared: set[str] = set()  # the fields that the constructor got
        self._from_files: set[str] = set()  # those that only a checkpoint brought
        self._loaded: Loaded | None = None
        self._has_synced = self._is_continuing = False
        self._callbacks: list[Callable[[], Any]] = []
        self._checkpoints: Checkpoints | None = None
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

    @checking_loops
    def commit(self, *, checkpoint: bool = False) -> None:
        """Marks the point to which a crash rolls back. Planned changes happen here.

        Every rank calls it after the same steps. `checkpoint` writes one even if none is due.
        """
        checkpoints = self._checkpoints
        if checkpoint and checkpoints is None:
            raise ValueError("commit(checkpoint=True) needs a folder. Call checkpoint_to() first.")
        self._prepare_commit()
        self._take_snapshot()
        if checkpoints is not None:
            if not checkpoints.options.allow_pickle:
                refuse_pickles(self._last.shared.pickled | self._last.inherited.pickled)
            checkpoints.note_commit(self._commits, checkpoint)
        if self._after_commit is not None:
            self._after_commit()
        elif checkpoints is not None and checkpoints.due:
            self._save_outside_run(checkpoints)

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
            refuse_pickles(Outliner(self._stored_fields()).pickled)
        self._checkpoints = Checkpoints(folder, commits, seconds, keep, options)

    def load_checkpoint(
        self,
        path: str | os.PathLike[str],
        *,
        allow_pickle: bool = False,
        new_fields: Iterable[str] = (),
    ) -> None:
        """Takes the fields of a file, or of a folder's newest whole one. Talks to no other rank."""
        path, options = Path(path).expanduser(), LoadOptions.of(allow_pickle, new_fields)
        contents = read_newest(path) if path.is_dir() else _checkpoint_file.read(path)
        self._note_originals()
        self._adopt(contents, options, is_training=False)
        self._loaded = Loaded(contents.number, contents.path.resolve())

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], Any]]) -> None:
        """Every rank calls each, with no arguments, once a new membership has its state."""
        callbacks = list(callbacks)
        for callback in callbacks:
            if not callable(callback):
                raise TypeError(f"a reset callback must be callable, not {callback!r}")
        self._callbacks += callbacks

    @property
    def _commits(self) -> int:
        """-1 until there is a snapshot."""
        return self._last.number

    def _add_fields(self, fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            if name.startswith("_"):
                raise ValueError(f"a field's name cannot start with an underscore: {name!r}")
            setattr(self, name, value)
            self._declared.add(name)
            Outliner({name: getattr(self, name)})

    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _stored_fields(self) -> dict[str, Any]:
        """Those that a checkpoint holds, and that a newcomer gets."""
        return {name: x for name, x in self._fields().items() if self._per_rank.get(name, True)}

    def _note_originals(self) -> None:
        """Call where every process's script has made the same fields: before it trains."""
        self._originals.note(Outliner(self._fields()))

    def _prepare_commit(self) -> None:
        """Lets each object get ready for a snapshot, or refuse it. That may take a collective."""
        if self._before_commit is not None:
            self._before_commit()
        if self._commits < 0:
            self._take_snapshot(-1)  # It finds the objects.
        for kind, thing in self._objects():
            kind.on_commit(thing)

    def _fill_spare(self) -> None:
        fields, marks = self._fields(), self._per_rank
        for snapshot, mark in zip(self._spare.snapshots, (None, True, False), strict=True):
            own = {name: x for name, x in fields.items() if marks.get(name) is mark}
            snapshot.take(Outliner(own, fields), self._originals)

    def _take_snapshot(self, number: int | None = None) -> None:
        self._replaced.check()
        self._fill_spare()
        number = max(self._commits, 0) + 1 if number is None else number
        vars(self).update(_last=self._spare._replace(number=number), _spare=self._last)
        self._spare.release()

    def _restore(self) -> None:
        if self._commits < 0:
            return
        for kind, thing in self._objects():
            kind.on_rollback(thing)
        self._go_back_to(self._last)

    def _go_back_to(self, commit: Commit) -> None:
        for name in set(self._fields()).difference(*(each.outlines for each in commit.snapshots)):
            delattr(self, name)
        for snapshot in commit.snapshots:
            vars(self).update(snapshot.roll_back(self._replaced))

    def _load(self, snapshot: Snapshot, **options: bool) -> None:
        vars(self).update(snapshot.load(self._fields(), self._originals, self._replaced, **options))

    def _sync(self, group: Group, source: int) -> None:
        """Gives every rank the source's present values, which become its last commit."""
        facts: list[_Facts] = group.all_gather_object(self._facts())
        has_synced, number = facts[source].has_synced, max(facts[source].commit, 0)
        standings = all_or_none([each.standing for each in facts])
        if not self._has_synced:
            self._note_originals()
            for name in facts[group.rank()].names.match(facts[source].names, source):
                delattr(self, name)
        if self._checkpoints is not None:
            self._checkpoints.enter(group, standings, number if has_synced else None)
        if not has_synced:
            source, number = self._start(group, [each.loaded for each in facts]) or (source, number)
        if group.rank() == source:
            self._take_snapshot(number)
        if group.size() > 1:
            self._hand_over(group, source, number, not all(each.has_synced for each in facts))
        self._has_synced, self._is_continuing = True, has_synced
        self._save(group, Due.NO)

    def _facts(self) -> _Facts:
        needed = self._stored_fields().keys() - self._from_files
        names = FieldNames(frozenset(self._declared), frozenset(self._fields()), frozenset(needed))
        standing = None if self._checkpoints is None else self._checkpoints.standing
        return _Facts(self._has_synced, self._commits, names, self._loaded, standing)

    def _start(self, group: Group, loads: list[Loaded | None]) -> tuple[int, int] | None:
        """The rank that has loaded a checkpoint, and the number of the job's commit."""
        checkpoints = self._checkpoints
        loaded = max(filter(None, loads), key=lambda each: each.number, default=None)
        if checkpoints is not None and (found := checkpoints.resume(group, self._adopt, loaded)):
            return found
        if loaded is None:
            return None
        if group.rank() == 0:
            logger.warning("Resumed from %s, which load_checkpoint() read.", loaded.path)
        return loads.index(loaded), 0

    def _hand_over(self, group: Group, source: int, number: int, has_heirs: bool) -> None:
        is_source = group.rank() == source
        _, shared, inherited, _ = self._last if is_source else self._spare
        self._per_rank |= group.broadcast_object(self._per_rank, root=source)
        shared.broadcast(group, source)
        if has_heirs:
            inherited.broadcast(group, source)
        if is_source:
            return
        self._load(shared, is_lagging=self._has_synced and number != self._commits)
        if not self._has_synced:
            self._load(inherited)
        # Taken anew, so that a rollback finds this rank's own objects.
        self._take_snapshot(number)

    def _objects(self) -> list[tuple[Kind, Any]]:
        return [each for snapshot in self._last.snapshots for each in snapshot.objects()]

    def _on_new_membership(self) -> None:
        for kind, thing in self._objects():
            kind.on_new_membership(thing)
        self._call_back()

    def _call_back(self) -> None:
        for callback in self._callbacks:
            callback()

    def _adopt(
        self, contents: _checkpoint_file.Contents, options: LoadOptions, *, is_training: bool = True
    ) -> None:
        """Loads the whole file, or raises and leaves the State as it was."""
        before, stored = self._fields().keys(), self._stored_fields().keys()
        options.check(contents, stored - self._from_files)
        self._fill_spare()
        try:
            for snapshot in (contents.shared, contents.inherited):
                for name in before - stored:  # The script has since made these each rank's own.
                    snapshot.outlines.pop(name, None)
                self._load(
                    snapshot,
                    allow_pickle=options.allow_pickle,
                    is_training=is_training,
                    is_lagging=self._has_synced,
                )
        except Exception:
            self._go_back_to(self._spare)
            raise
        finally:
            self._spare.release()
        self._from_files |= self._fields().keys() - before
        self._per_rank |= dict.fromkeys(contents.inherited.outlines.keys() - before, True)

    def _save(self, group: Group | None, due: Due) -> None:
        """Writes the last commit if that is due, or `due` makes it so. With no `group`, alone."""
        if (checkpoints := self._checkpoints) is not None and self._has_synced:
            checkpoints.due = max(checkpoints.due, due)
            if checkpoints.due:
                checkpoints.save(group, self._commits, [self._last.shared, self._last.inherited])

    def _save_outside_run(self, checkpoints: Checkpoints) -> None:
        checkpoints.due = Due.NO
        if not self._has_synced:
            raise KungFuError(
                "A checkpoint is due, but this State has not resumed from its folder, and would "
                "overwrite what is there. Train in a function that kf.elastic.run wraps."
            )
        if rank() == 0:
            self._save(None, Due.REQUIRED)  # Out here, nothing would repeat it.
