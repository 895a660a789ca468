"""Checks that the fields of a checkpoint, or of another rank's State, fit this script's."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from kungfu.collective import MismatchError
from kungfu.elastic._checkpoints._checkpointer import CheckpointerStatus, LoadedCheckpoint
from kungfu.elastic._shards._bound import TREES
from kungfu.elastic._snapshots._snapshot import SnapshotSet


class LoadOptions(NamedTuple):
    """What a script accepts from a checkpoint."""

    allow_pickle: bool
    new_fields: frozenset[str]

    @classmethod
    def of(cls, allow_pickle: bool, new_fields: Iterable[str]) -> "LoadOptions":
        names = list(new_fields) if isinstance(new_fields, Iterable) else [new_fields]
        if isinstance(new_fields, str) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"new_fields must be a list of fields' names, not {new_fields!r}")
        return cls(allow_pickle, frozenset(names))

    def check(self, path: Path, commit: SnapshotSet, fields: Collection[str]) -> None:
        """Raises unless the file has each of `fields`, and may be loaded."""
        saved = {name for snapshot in commit.stored for name in snapshot.outlines}
        if missing := sorted(set(fields) - saved - self.new_fields):
            unknown = saved - set(fields)
            hint = f" It has {_name(unknown)}, which the State lacks." if unknown else ""
            raise ValueError(
                f"The checkpoint {path} lacks {_name(missing)} of this State.{hint}\n"
                "Name each field as the checkpoint does. If it is new, and should keep the value "
                f"that the script gave it, pass new_fields={missing}."
            )
        if not self.allow_pickle:
            refuse_pickles(commit.pickled, str(path))


class SyncReport(NamedTuple):
    """What a rank tells the others of its State when a membership begins."""

    has_synced: bool
    commit: int
    loaded: LoadedCheckpoint | None
    checkpointer: CheckpointerStatus | None
    declared: set[str]  # the fields given to its constructor
    present: set[str]
    needed: set[str]  # those of its own script that must get another rank's value

    def match(self, source: "SyncReport", rank: int) -> set[str]:
        """Raises unless the source runs the same script. Returns the fields that it has deleted."""
        deleted = source.declared - source.present
        if extra := self.needed - source.present - deleted:
            difference = f"has {_name(extra)}, which that of rank {rank} lacks"
        elif absent := (source.declared & source.needed) - self.present:
            difference = f"lacks {_name(absent)}, which that of rank {rank} has"
        else:
            return self.present & deleted
        raise MismatchError(
            f"This worker's State {difference}.\nEvery worker must make the same fields. Mark "
            "one that is a worker's own with PerRank."
        )


def check_all_or_none(statuses: list[CheckpointerStatus | None]) -> list[CheckpointerStatus]:
    """Raises if only some ranks have checkpoints. Returns the statuses of those that do."""
    if any(statuses) and not all(statuses):
        caller = next(rank for rank, status in enumerate(statuses) if status)
        raise MismatchError(
            f"Rank {caller} has called checkpoint_to(), but rank {statuses.index(None)} has not.\n"
            "Every rank must call it, since any may become the one that writes."
        )
    return [status for status in statuses if status]


def refuse_pickles(pickled: dict[str, str], where: str = "this State") -> None:
    """Raises if any field holds a pickle. `pickled` gives its type by the field's name."""
    for name, kind in pickled.items():
        field = "A bound object" if name == TREES else f"The field {name!r}"
        raise ValueError(
            f"{field} of {where} holds a {kind}, which only pickle can store. Loading "
            "a pickle can run any code. Pass allow_pickle=True if you trust all who can write "
            "the checkpoints, or give the object state_dict() and load_state_dict()."
        )


def _name(fields: Collection[str]) -> str:
    return f"the field{'s' * (len(fields) > 1)} {', '.join(map(repr, sorted(fields)))}"
