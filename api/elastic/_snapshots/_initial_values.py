"""Tells the objects that the script put in its State from those that training has bound since.

Another process has run the same script as far as its training function. So it has the same initial
objects, and values go into them, where the script's other names see them. But if training has
bound a field to something else and the initial object is still in use, as part of the data or of
the model, then writing to it would change what is not the field's. So a snapshot's header lists
such changes.
"""

from dataclasses import dataclass, field
from typing import Any

from kungfu._frameworks._checksums import checksum
from kungfu.elastic._snapshots._arrays import spec_of
from kungfu.elastic._snapshots._memory import allocation_of, locate, memory_owner
from kungfu.elastic._snapshots._outline import FlatFields, MutablePart
from kungfu.elastic._snapshots._references import weak_reference


@dataclass
class FieldChanges:
    """What training has done at each path. Part of the checkpoint format.

    The paths are those of `MutablePart`, and the keys of settings those of the object's adapter.
    """

    rebound: list[str] = field(default_factory=list)  # while the initial value is in use elsewhere
    moved: list[str] = field(default_factory=list)  # holds something other than its initial value
    written: list[str] = field(default_factory=list)  # in place, if only a part of its memory
    same: dict[str, str] = field(default_factory=dict)  # the first path with the same value
    settings: dict[str, Any] = field(default_factory=dict)  # those of an object that have changed


class _InitialValue:
    """What stood at one path. An array is known by its location, and any other by its identity."""

    def __init__(self, part: MutablePart, value: Any, fields: FlatFields) -> None:
        self.field = part.field
        self.settings = fields.adapters[id(value)].settings() if part.tag == "object" else {}
        self._location = self._checksum = None
        if part.tag == "array" and fields.specs[part.outline[1]].kind != "parameter":
            self._location, owner = locate(value), memory_owner(value)
            # Memory of an unknown owner counts as in use for ever.
            self.reference = (lambda: True) if owner is None else weak_reference(owner)
            if not part.is_in_object and value.nbytes < allocation_of(value)[1]:
                self._checksum = checksum(value)
        else:
            self.reference = weak_reference(value)

    def is_same(self, value: Any) -> bool:
        if (own := self.reference()) is None or self._location is None:
            return own is value
        return spec_of(value) is not None and locate(value) == self._location

    def was_written(self, value: Any) -> bool:
        return self._checksum is not None and self._checksum != checksum(value)


class InitialValues:
    """Weak references to the parts of a State's fields as they were before training, by path."""

    def __init__(self) -> None:
        self._by_path: dict[str, _InitialValue] = {}

    def note(self, fields: FlatFields) -> None:
        """Records the values at paths that it has not seen before."""
        for part, value in fields.parts():
            if part.path not in self._by_path:
                self._by_path[part.path] = _InitialValue(part, value, fields)

    def is_initial(self, path: str, value: Any) -> bool:
        return path in self._by_path and self._by_path[path].is_same(value)

    def settings(self, path: str) -> dict[str, Any]:
        return self._by_path[path].settings if path in self._by_path else {}

    def changes(self, fields: FlatFields) -> FieldChanges:
        changes, kept = FieldChanges(), set()
        first: dict[int, str] = {}
        for part, value in fields.parts():
            if self.is_initial(path := part.path, value):
                kept.add(path)
                if self._by_path[path].was_written(value):
                    changes.written.append(path)
            else:
                changes.moved.append(path)
            if part.tag != "array" and first.setdefault(id(value), path) != path:
                changes.same[path] = first[id(value)]
            if part.tag == "object":
                before, now = self.settings(path), fields.adapters[id(value)].settings()
                changed = {k: x for k, x in now.items() if k not in before or before[k] != x}
                changes.settings[path] = changed
        for path, x in self._by_path.items():
            if x.field in fields.outlines and path not in kept and x.reference() is not None:
                changes.rebound.append(path)
        return changes
