"""Tells the objects that the script put in its State from those that training has bound since.

Another process has run the same script as far as its training function. So it has the same initial
objects, and values go into them, where the script's other names see them. But if training has
bound a field to something else and the initial object is still in use, as part of the data or of
the model, then writing to it would change what is not the field's. So a snapshot's header lists
such changes.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any, TypedDict

from kungfu._frameworks._checksums import checksum
from kungfu.elastic._snapshots._arrays import spec_of
from kungfu.elastic._snapshots._memory import (
    MemoryLocation,
    allocation_of,
    locate,
    memory_owner,
)
from kungfu.elastic._snapshots._outline import FlatFields, mutable_parts
from kungfu.elastic._snapshots._references import weak_reference


class FieldChanges(TypedDict):
    """What training has done at each path. Part of the checkpoint format."""

    rebound: list[str]  # while the initial value is in use elsewhere
    moved: list[str]  # holds something other than its initial value
    written: list[str]  # in place, of the arrays that are only a part of their memory
    same: dict[str, str]  # the first path that holds the same container or object
    settings: dict[str, dict[str, Any]]  # those of an object that have changed


@dataclass
class _InitialValue:
    field_name: str
    reference: Any  # to the value, or to the owner of an array's memory. None if that is unknown
    location: MemoryLocation | None = None
    checksum: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    def is_in_use(self) -> bool:
        return self.reference is None or self.reference() is not None


class InitialValues:
    """Weak references to the parts of a State's fields as they were before training, by path."""

    def __init__(self) -> None:
        self._by_path: dict[str, _InitialValue] = {}

    def note(self, fields: FlatFields) -> None:
        """Records the values at paths that it has not seen before."""
        for part in mutable_parts(fields.outlines):
            if part.path in self._by_path:
                continue
            value = fields.value_of(part)
            if part.tag == "array" and fields.specs[part.outline[1]].kind != "parameter":
                owner = memory_owner(value)
                reference = None if owner is None else weakref.ref(owner)
                initial = _InitialValue(part.field, reference, locate(value))
                if not part.is_in_object and value.nbytes < allocation_of(value)[1]:
                    initial.checksum = checksum(value)
            else:
                initial = _InitialValue(part.field, weak_reference(value))
                if part.tag == "object":
                    initial.settings = fields.adapters[id(value)].settings()
            self._by_path[part.path] = initial

    def is_initial(self, path: str, value: Any) -> bool:
        if (initial := self._by_path.get(path)) is None or not initial.is_in_use():
            return False
        if initial.location is None:
            return initial.reference() is value
        return spec_of(value) is not None and locate(value) == initial.location

    def settings(self, path: str) -> dict[str, Any]:
        return self._by_path[path].settings if path in self._by_path else {}

    def changes(self, fields: FlatFields) -> FieldChanges:
        changes, kept = FieldChanges(rebound=[], moved=[], written=[], same={}, settings={}), set()
        first: dict[int, str] = {}
        for part in mutable_parts(fields.outlines):
            path, value = part.path, fields.value_of(part)
            if self.is_initial(path, value):
                kept.add(path)
                first_sum = self._by_path[path].checksum
                if first_sum is not None and first_sum != checksum(value):
                    changes["written"].append(path)
            else:
                changes["moved"].append(path)
            if part.tag != "array" and first.setdefault(id(value), path) != path:
                changes["same"][path] = first[id(value)]
            if part.tag == "object":
                before, now = self.settings(path), fields.adapters[id(value)].settings()
                changed = {k: x for k, x in now.items() if k not in before or before[k] != x}
                changes["settings"][path] = changed
        for path, initial in self._by_path.items():
            if initial.field_name in fields.outlines and path not in kept and initial.is_in_use():
                changes["rebound"].append(path)
        return changes
