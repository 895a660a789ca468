"""What the script put in its State, as against what training has bound there since.

Another process has run the same script as far as its training function. So it has the originals,
and values go into them, where the script's other names see them. But if training has bound a field
to something else and the original is still in use, as part of the data or of the model, then
writing to it would change what is not the field's. A snapshot's header says which is which.
"""

import weakref
from dataclasses import dataclass
from typing import Any, TypedDict

from kungfu._frameworks._checksums import checksum
from kungfu.elastic.snapshots._arrays import spec_of
from kungfu.elastic.snapshots._memory import Location, locate, owner_of, whole_of
from kungfu.elastic.snapshots._outline import Outliner, places
from kungfu.elastic.snapshots._references import refer_to


class Changes(TypedDict):
    """What training has done at each path. Part of the checkpoint format."""

    rebound: list[str]  # while the original is in use elsewhere
    moved: list[str]  # holds something other than an original
    written: list[str]  # in place, of the arrays that are only a part of their memory
    same: dict[str, str]  # the first path that holds the same container or object
    settings: dict[str, dict[str, Any]]  # those of an object's setup that have changed


@dataclass
class _Original:
    field: str
    reference: Any  # to the value, or to the owner of an array's memory. None if that is unknown
    location: Location | None = None
    checksum: int | None = None
    settings: dict[str, Any] | None = None

    def is_in_use(self) -> bool:
        return self.reference is None or self.reference() is not None


class Originals:
    def __init__(self) -> None:
        self._by_path: dict[str, _Original] = {}

    def note(self, source: Outliner) -> None:
        """Takes as originals what stands at paths that it has not seen."""
        for place in places(source.outlines):
            if place.path in self._by_path:
                continue
            value = source.value_at(place)
            if place.outline[0] == "array" and source.specs[place.outline[1]].kind != "parameter":
                owner = owner_of(value)
                reference = None if owner is None else weakref.ref(owner)
                original = _Original(place.field, reference, locate(value))
                if not place.is_in_object and value.nbytes < whole_of(value)[1]:
                    original.checksum = checksum(value)
            else:
                original = _Original(place.field, refer_to(value))
                if place.outline[0] == "object":
                    original.settings = source.objects[id(value)][1].settings()
            self._by_path[place.path] = original

    def is_original(self, path: str, value: Any) -> bool:
        if (original := self._by_path.get(path)) is None or not original.is_in_use():
            return False
        if original.location is None:
            return original.reference() is value
        return spec_of(value) is not None and locate(value) == original.location

    def settings(self, path: str) -> dict[str, Any]:
        original = self._by_path.get(path)
        return (original and original.settings) or {}

    def changes(self, source: Outliner) -> Changes:
        changes, kept = Changes(rebound=[], moved=[], written=[], same={}, settings={}), set()
        first: dict[int, str] = {}
        for place in places(source.outlines):
            path, value = place.path, source.value_at(place)
            if self.is_original(path, value):
                kept.add(path)
                first_sum = self._by_path[path].checksum
                if first_sum is not None and first_sum != checksum(value):
                    changes["written"].append(path)
            else:
                changes["moved"].append(path)
            if place.outline[0] != "array" and first.setdefault(id(value), path) != path:
                changes["same"][path] = first[id(value)]
            if place.outline[0] == "object":
                before, now = self.settings(path), source.objects[id(value)][1].settings()
                changed = {k: x for k, x in now.items() if k not in before or before[k] != x}
                changes["settings"][path] = changed
        for path, original in self._by_path.items():
            if original.field in source.outlines and path not in kept and original.is_in_use():
                changes["rebound"].append(path)
        return changes
