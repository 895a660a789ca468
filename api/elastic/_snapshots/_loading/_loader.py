"""Loads a snapshot into one State's fields: in a rollback, or when it is another process's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kungfu.elastic._snapshots._adapters import ParameterNames
from kungfu.elastic._snapshots._arrays import spec_of
from kungfu.elastic._snapshots._initial_values import InitialValues
from kungfu.elastic._snapshots._loading._rebuilding import Rebuilder
from kungfu.elastic._snapshots._loading._stale import StaleObjects
from kungfu.elastic._snapshots._loading._targets import LoadTargets, TargetMatcher, rollback_targets
from kungfu.elastic._snapshots._memory import locate
from kungfu.elastic._snapshots._outline import FlatFields, mutable_parts
from kungfu.elastic._snapshots._snapshot import Snapshot


class SnapshotLoader:
    """Its methods change objects in place, and return the values to which to bind the fields."""

    def __init__(self) -> None:
        self.initial, self.stale = InitialValues(), StaleObjects()

    def roll_back(self, snapshot: Snapshot) -> dict[str, Any]:
        """Loads a snapshot that this process took."""
        for adapter in snapshot.source.adapters.values():
            adapter.restore_settings()
        targets = rollback_targets(snapshot.source)
        return self._rebuild(snapshot, targets, {}, allow_pickle=True, is_training=True)

    def load(
        self,
        snapshot: Snapshot,
        fields: dict[str, Any],
        *,
        allow_pickle: bool = True,
        is_training: bool = True,
        is_lagging: bool = False,
    ) -> dict[str, Any]:
        """Loads another process's snapshot, into the present `fields` where that is right."""
        present = FlatFields(fields)
        with _naming_in_errors("its fields"):
            targets = TargetMatcher(snapshot, self.initial, is_lagging=is_lagging).match(present)
        return self._rebuild(snapshot, targets, fields, allow_pickle, is_training)

    def _rebuild(
        self,
        snapshot: Snapshot,
        targets: LoadTargets,
        fields: dict[str, Any],
        allow_pickle: bool,
        is_training: bool,
    ) -> dict[str, Any]:
        with _naming_in_errors("its arrays"):
            rebuilder = Rebuilder(snapshot, targets, allow_pickle)
        values, pending = {}, {}
        for name, outline in snapshot.outlines.items():
            with _naming_in_errors(f"the field {name!r}"):
                values[name] = rebuilder.build(outline)
            pending[name], rebuilder.pending = rebuilder.pending, []
        # Only now, since an optimizer needs the parameters of any field.
        parameters = ParameterNames(fields | values)
        for name, loads in pending.items():
            with _naming_in_errors(f"the field {name!r}"):
                for adapter_class, target, state, extra_tensors, settings in loads:
                    adapter = adapter_class(target, parameters)
                    if settings is not None:
                        adapter.apply_settings(settings, is_training=is_training)
                    adapter.load_extra_tensors(extra_tensors)
                    adapter.load(state)
        built = {x.path: rebuilder.built(x.outline) for x in mutable_parts(snapshot.outlines)}
        kept = set(map(_identity, built.values()))
        for part, old in targets.expected:
            if not (part.is_in_object or part.tag == "object" or _identity(old) in kept):
                self.stale.add(part.field, old, built.get(part.path))
        return values


def _identity(value: Any) -> object:
    return id(value) if spec_of(value) is None else locate(value)


@contextmanager
def _naming_in_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"State cannot load {what}: {error}\nEvery rank, and a job that resumes from a "
            "checkpoint, must make its State from the same kinds of object."
        ) from error
