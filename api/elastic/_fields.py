"""A State's fields and their one snapshot, which a rollback reads and a hand-over overwrites.

While a rank trains, the snapshot is whole and the fields may be ahead of it. Between memberships
the fields are whole, and the snapshot may be half another rank's.
"""

from collections.abc import Collection, Set
from typing import Any

from kungfu import Group
from kungfu.elastic._shards._bound import BoundFields
from kungfu.elastic._snapshots._hand_over import HandOver
from kungfu.elastic._snapshots._initial_values import InitialValues
from kungfu.elastic._snapshots._loading._rebuilding import load_snapshot
from kungfu.elastic._snapshots._loading._stale import StaleObject
from kungfu.elastic._snapshots._outline import FlatFields
from kungfu.elastic._snapshots._snapshot import Snapshot, SnapshotSet, flatten


class PerRank:
    """Marks a field that differs between ranks: `State(rng=PerRank(rng))`.

    Each rank rolls back its own. A new rank keeps the value that it made, or with `inherit`
    starts from a copy of a survivor's.
    """

    def __init__(self, value: Any, *, inherit: bool = False) -> None:
        self.value, self.inherit = value, inherit


class Fields:
    """The base of `State`."""

    def __init__(self) -> None:
        self._per_rank: dict[str, bool] = {}  # whether a joiner inherits it
        self._initial = InitialValues()
        self._stale: list[StaleObject] = []
        self._last = SnapshotSet(self._initial)
        self._bound = BoundFields()
        self._open_hand_over: HandOver | None = None
        self._declared: set[str] = set()  # the fields that the constructor got
        self._has_synced = False

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            self._check_name(name)
        if isinstance(value, PerRank):
            self._per_rank[name], value = bool(value.inherit), value.value
        super().__setattr__(name, value)

    @property
    def _commit_number(self) -> int:
        """The number of the last commit, or -1 before the first."""
        return self._last.number

    def _check_name(self, name: str) -> None:
        if name.startswith("_"):
            raise ValueError(f"a field's name cannot start with an underscore: {name!r}")
        if callable(getattr(type(self), name, None)):
            raise ValueError(f"{name!r} is a method of State. Give the field another name.")

    def _add_fields(self, fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            self._check_name(name)
            setattr(self, name, value)
            self._declared.add(name)
            FlatFields({name: getattr(self, name)})  # Raises for what no snapshot can hold.

    def _fields(self) -> dict[str, Any]:
        """The fields as a snapshot has them. A bound one is None there."""
        bound = self._bound.names
        return {k: None if k in bound else x for k, x in vars(self).items() if k[:1] != "_"}

    def _stored_fields(self) -> dict[str, Any]:
        """The fields that a checkpoint holds, and that a joiner gets."""
        return {name: x for name, x in self._fields().items() if self._per_rank.get(name, True)}

    def _note_initial_values(self) -> None:
        """Notes the fields' objects. Call it before training, when all processes have the same."""
        self._initial.note(FlatFields(self._fields()))

    def _take_snapshot(
        self, number: int | None = None, unchanged: Collection[Snapshot] = ()
    ) -> None:
        """Copies the fields, as the next commit or as the one of `number`."""
        self._finish_hand_over()
        self._stale[:] = [each for each in self._stale if each.check()]
        number = max(self._commit_number, 0) + 1 if number is None else number
        self._last.take(flatten(self._fields(), self._per_rank), number, unchanged)

    def _roll_back(self) -> None:
        """Puts the fields back as they were at the last commit."""
        if self._commit_number < 0:
            return
        self._finish_hand_over()
        self._last.require_whole()
        for adapter in self._last.adapters:
            adapter.on_rollback()
        self._last.shared.copy_back()
        self._roll_back_to(self._last)

    def _roll_back_to(self, commit: SnapshotSet) -> None:
        for name in set(self._fields()).difference(*(each.outlines for each in commit.snapshots)):
            delattr(self, name)
        for snapshot in commit.snapshots:
            self._load(snapshot)

    def _drop_fields(self, names: Set[str], shared: Snapshot) -> None:
        """Deletes those of the plain fields that a snapshot lacks."""
        for name in names - self._per_rank.keys() - shared.outlines.keys():
            delattr(self, name)

    def _load(self, snapshot: Snapshot, **options: bool) -> None:
        values = load_snapshot(snapshot, self._fields(), self._initial, self._stale, **options)
        vars(self).update(values)

    def _hand_over(
        self,
        group: Group,
        source: int,
        number: int,
        *,
        has_newcomers: bool,
        is_new: bool,
        may_be_late: bool = False,
    ) -> None:
        """Makes the source's snapshot every rank's commit of `number`, and loads it.

        Newcomers, such as this rank with `is_new`, also get the inherited fields.
        """
        last, is_source = self._last, group.rank() == source
        if group.size() > 1:
            last.is_whole = is_source  # If a loss comes now, the fields themselves still are.
            shared = HandOver(group, source, last.shared)
            kinds = shared.run(self._per_rank, has_newcomers=has_newcomers, may_be_late=may_be_late)
            self._per_rank |= kinds
            if has_newcomers and any(kinds.values()):
                HandOver(group, source, last.inherited).run(is_wanted=is_new)
            if not is_source:
                self._load_hand_over(shared, number, is_new)
            self._open_hand_over = shared
        last.number = number

    def _load_hand_over(self, hand_over: HandOver, number: int, is_new: bool) -> None:
        last, shared = self._last, self._last.shared
        is_lagging = self._has_synced and number != last.number
        if is_lagging or is_new:
            self._drop_fields(self._fields().keys(), shared)

        def load() -> list[FlatFields]:
            self._load(shared, is_lagging=is_lagging)
            if is_new:
                self._load(last.inherited, is_lagging=is_lagging)
            return flatten(self._fields(), self._per_rank)

        sources = load()
        if shared.late and not shared.describes(sources[0]):
            hand_over.finish()
            shared.late = []
            sources = load()
        # Taken anew, so that a rollback finds this rank's own objects.
        late, is_alike = shared.late, not (is_new or hand_over.has_received)
        last.take(sources, number, last.snapshots if is_alike else [shared])
        if late:
            hand_over.fill_in_background(late)

    def _finish_hand_over(self) -> None:
        if self._open_hand_over is not None:
            self._open_hand_over.finish()
            self._open_hand_over = None
