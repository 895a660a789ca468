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
from kungfu.elastic import _checkpoint_file
from kungfu.elastic._checkpoints import Checkpoints, find_newest, read_newest, refuse_pickles
from kungfu.elastic._kinds import Kind
from kungfu.elastic._outline import Outliner
from kungfu.elastic._snapshot import Snapshot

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
    own: Snapshot


class State:
    """Its attributes are its fields, but for those whose names start with an underscore."""

    def __init__(self, /, **fields: Any) -> None:
        self._per_rank: dict[str, bool] = {}  # whether a newcomer inherits it
        self._last = Commit(-1, Snapshot(), Snapshot())
        self._spare = Commit(-1, Snapshot(), Snapshot())
        self._has_synced = self._is_continuing = False
        self._callbacks: list[Callable[[], Any]] = []
        self._checkpoints: Checkpoints | None = None
        self._after_commit: Callable[[], Any] | None = None
        self._add_fields(fields)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and callable(getattr(type(self), name, None)):
            raise ValueError(f"{name!r} is a method of State. Give the field another name.")
        if isinstance(value, PerRank):
            self._per_rank[name], value = value.inherit, value.value
        super().__setattr__(name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __repr__(self) -> str:
        return f"<State of {', '.join(self._fields()) or 'no fields'}>"

    def commit(self, *, checkpoint: bool = False) -> None:
        """Marks the point to which a crash rolls back. Planned changes happen here.

        Every rank calls it after the same steps. `checkpoint` writes one even if none is due.
        """
        checkpoints = self._checkpoints
        if checkpoint and checkpoints is None:
            raise ValueError("commit(checkpoint=True) needs a folder. Call checkpoint_to() first.")
        self._take_snapshot()
        for kind, thing in self._objects():
            kind.on_commit(thing)
        if checkpoints is not None:
            self._check_storable(checkpoints, self._last.shared.pickled | self._last.own.pickled)
            checkpoints.note_commit(self._commits, checkpoint)
        if self._after_commit is not None:
            self._after_commit()
        # Only now, so that a rank that is cut off from the job writes nothing.
        self._save_if_due(must_succeed=checkpoint)

    def checkpoint_to(
        self,
        folder: str | os.PathLike[str],
        *,
        commits: int | None = None,
        seconds: float | None = None,
        keep: int = 3,
        allow_pickle: bool = False,
    ) -> None:
        """Makes `run` resume from `folder`, and rank 0 write there at an interval.

        With no `commits` or `seconds`, that is 10 minutes. Every rank calls this, before `run`.
        """
        if self._has_synced:
            raise KungFuError(
                "checkpoint_to() comes too late to resume. Call it before the function that "
                "kf.elastic.run wraps."
            )
        checkpoints, trial = Checkpoints(folder, commits, seconds, keep, allow_pickle), Outliner()
        for name, value in self._fields().items():
            trial.field(name, value)
        self._check_storable(checkpoints, trial.pickled)
        self._checkpoints = checkpoints

    def load_checkpoint(self, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> None:
        """Takes the fields of a file, or of a folder's newest whole one. Talks to no other rank."""
        path = Path(path).expanduser()
        self._adopt(
            read_newest(path) if path.is_dir() else _checkpoint_file.read(path), allow_pickle
        )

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
            Outliner().field(name, getattr(self, name))

    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _take_snapshot(self, number: int | None = None) -> None:
        fields, (_, shared, own) = self._fields(), self._spare
        shared.take({name: x for name, x in fields.items() if name not in self._per_rank})
        own.take({name: x for name, x in fields.items() if name in self._per_rank})
        complete = Commit(max(self._commits, 0) + 1 if number is None else number, shared, own)
        vars(self).update(_last=complete, _spare=self._last)
        self._spare.shared.release()
        self._spare.own.release()

    def _restore(self) -> None:
        if self._commits < 0:
            return
        _, shared, own = self._last
        for kind, thing in self._objects():
            kind.on_rollback(thing)
        for name in self._fields().keys() - shared.outlines.keys() - own.outlines.keys():
            delattr(self, name)
        self._load(shared)
        self._load(own)

    def _load(self, snapshot: Snapshot) -> None:
        vars(self).update(snapshot.restore(self._fields()))

    def _sync(self, group: Group, source: int) -> None:
        """Gives every rank the source's present values, which become its last commit."""
        own = self._has_synced, self._checkpoints is not None, self._commits, self._per_rank
        facts = group.all_gather_object(own)
        has_synced, has_folder, number, per_rank = facts[source]
        if has_folder and not has_synced:
            source, number = self._resume(group) or (source, number)
        if group.rank() == source:
            self._take_snapshot(max(number, 0))
        if group.size() > 1:
            self._per_rank |= per_rank
            has_heirs = any(per_rank.values()) and not all(synced for synced, *_ in facts)
            self._hand_over(group, source, max(number, 0), has_heirs)
        self._has_synced, self._is_continuing = True, has_synced
        self._save_if_due(must_succeed=False)

    def _hand_over(self, group: Group, source: int, number: int, has_heirs: bool) -> None:
        is_source = group.rank() == source
        shared = (self._last if is_source else self._spare).shared
        shared.broadcast(group, source)
        inherited = self._inheritance() if is_source and has_heirs else Snapshot()
        if has_heirs:
            inherited.broadcast(group, source)
        if is_source:
            return
        self._load(shared)
        if not self._has_synced:
            self._load(inherited)
        # Taken anew, so that a rollback finds this rank's own objects.
        self._take_snapshot(number)

    def _inheritance(self) -> Snapshot:
        snapshot = Snapshot()
        snapshot.take({name: x for name, x in self._fields().items() if self._per_rank.get(name)})
        return snapshot

    def _objects(self) -> list[tuple[Kind, Any]]:
        return [*self._last.shared.objects(), *self._last.own.objects()]

    def _on_new_membership(self) -> None:
        for kind, thing in self._objects():
            kind.on_new_membership(thing)
        self._call_back()

    def _call_back(self) -> None:
        for callback in self._callbacks:
            callback()

    def _resume(self, group: Group) -> tuple[int, int] | None:
        """The rank that has loaded a checkpoint, and the number of its commit."""
        own = self._checkpoints
        if (found := find_newest(own.folder if own else None, group)) is None:
            return None
        reader, number, contents = found
        if contents is not None and own is not None:
            self._adopt(contents, own.allow_pickle)
            logger.info("Resumed from %s.", contents.path)
        return reader, number

    def _adopt(self, contents: _checkpoint_file.Contents, allow_pickle: bool) -> None:
        for snapshot in (contents.shared, contents.inherited):
            if not allow_pickle:
                refuse_pickles(snapshot.pickled, str(contents.path))
        for snapshot in (contents.shared, contents.inherited):
            vars(self).update(snapshot.restore(self._fields(), allow_pickle=allow_pickle))

    def _check_storable(self, checkpoints: Checkpoints, pickled: dict[str, str]) -> None:
        if pickled and not checkpoints.allow_pickle:
            stored = {name: x for name, x in pickled.items() if self._per_rank.get(name, True)}
            refuse_pickles(stored, "this State")

    def _save_if_due(self, *, must_succeed: bool) -> None:
        if self._checkpoints is None or not self._checkpoints.is_due:
            return
        self._checkpoints.is_due = False
        if not self._has_synced:
            raise KungFuError(
                "A checkpoint is due, but this State has not resumed from its folder, and would "
                "overwrite what is there. Train in a function that kf.elastic.run wraps."
            )
        if rank() == 0:
            self._save_now(must_succeed=must_succeed)

    def _save_now(self, *, must_succeed: bool = False) -> None:
        """Writes the last commit. Call it before the fields change again."""
        if self._checkpoints is None or not self._has_synced:
            return
        try:
            self._checkpoints.write(self._commits, [self._last.shared, self._inheritance()])
        except OSError as error:
            if must_succeed:
                raise
            folder = self._checkpoints.folder
            logger.warning("Cannot write a checkpoint to %s: %s. Training goes on.", folder, error)
