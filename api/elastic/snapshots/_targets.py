"""Chooses, for each part of a snapshot, the script's object that takes its value: its home."""

import copy
from collections import Counter
from typing import Any

from kungfu.elastic.snapshots._arrays import Block, can_hold
from kungfu.elastic.snapshots._memory import whole_of
from kungfu.elastic.snapshots._objects._modules import is_torch
from kungfu.elastic.snapshots._originals import Changes, Originals
from kungfu.elastic.snapshots._outline import Outliner, Place, places


class Homes:
    """A part with no home is made anew. Outlines go by their ids, and arrays by their indices."""

    def __init__(self) -> None:
        self.values: dict[int, Any] = {}
        self.same: dict[int, int] = {}  # the first outline of a value that has several
        self.settings: dict[int, dict[str, Any]] = {}
        self.arrays: dict[int, Any] = {}
        self.holders: dict[int, int] = {}  # of arrays that are alike, the one whose home they share
        self.read_only: set[int] = set()  # homes that serve only if they have the values already
        # What the script expects to find in its State afterwards.
        self.expected: list[tuple[Place, Any]] = []


def homes_in_rollback(source: Outliner) -> Homes:
    """Values go back to the very objects that they were taken from."""
    homes = Homes()
    homes.values, homes.arrays = source.origins, dict(enumerate(source.arrays))
    homes.expected = [(place, source.value_at(place)) for place in places(source.outlines)]
    return homes


class HomeFinder:
    """For another process's snapshot. Values go to what stands at the same path here.

    `changes` is None for a checkpoint of format 1. With `is_lagging`, this rank has trained to
    another commit than the snapshot's, so what it has bound since may not be the fields' any more.
    """

    def __init__(
        self, block: Block, changes: Changes | None, originals: Originals, *, is_lagging: bool
    ) -> None:
        self._block, self._changes, self._originals = block, changes, originals
        self._is_lagging, self._homes = is_lagging, Homes()
        self._copied: tuple[str, ...] = ()  # how the paths within copied objects begin

    def find(self, outlines: dict[str, Any], present: Outliner) -> Homes:
        rebound = set(self._changes["rebound"] if self._changes else ())
        moved = set(self._changes["moved"] if self._changes else ())
        saved = {place.path: place for place in places(outlines)}
        arrays, values = [], []
        # A value in several places goes to the one where the script had put it.
        for own in sorted(places(present.outlines), key=lambda place: place.path in moved):
            value, place = present.value_at(own), saved.get(own.path)
            if self._originals.is_original(own.path, value):
                is_home = own.path not in rebound
            elif self._is_lagging:
                is_home = own.is_in_object or own.outline[0] == "object" or _is_parameter(value)
            else:
                is_home = True
            if is_home and own.field in outlines:
                self._homes.expected.append((own, value))
            if place is None or place.outline[0] != own.outline[0]:
                continue
            if own.outline[0] != "array":
                values.append((not is_home, place, value))
            elif is_home:
                arrays.append((place, own.outline[1]))
        self._place_values(saved, sorted(values, key=lambda entry: entry[0]))
        self._place_arrays(arrays, present)
        return self._homes

    def _place_values(self, saved: dict[str, Place], found: list[tuple[bool, Place, Any]]) -> None:
        homes, changes = self._homes, self._changes
        for path, first in (changes["same"] if changes else {}).items():
            homes.same[id(saved[path].outline)] = id(saved[first].outline)
        taken: dict[int, Any] = {}
        for is_rebound, place, value in found:
            key = homes.same.get(id(place.outline), id(place.outline))
            if key in homes.values:
                continue
            rival = taken.get(id(value))
            if place.outline[0] == "object":
                # Only the script can make one. A copy of an optimizer would train other weights.
                is_shared = rival and not changes and self._are_equal(rival, place.outline)
                if (rival and not is_shared) or (is_rebound and is_torch(value, "nn", "Module")):
                    value, self._copied = copy.deepcopy(value), (*self._copied, f"{place.path}/")
                if changes:
                    own = self._originals.settings(place.path)
                    homes.settings[key] = own | changes["settings"][place.path]
            elif is_rebound or rival:
                continue
            homes.values[key], taken[id(value)] = value, place.outline

    def _place_arrays(self, found: list[tuple[Place, int]], present: Outliner) -> None:
        homes, specs = self._homes, self._block.specs
        written = set(self._changes["written"] if self._changes else ())
        covered: Counter[tuple[int, int]] = Counter()
        for array, spec in zip(present.arrays, present.specs, strict=True):
            covered[whole_of(array)] += 0 if spec.view else spec.nbytes
        # Where two would share memory, a whole comes before its parts, and a model's before others.
        found.sort(key=lambda entry: (-present.specs[entry[1]].nbytes, not entry[0].is_in_object))
        taken = set()
        for place, own in found:
            index, value, location = place.outline[1], present.arrays[own], present.locations[own]
            base, *within = specs[index].view or (index,)
            if index in homes.arrays or place.path.startswith(self._copied):
                continue
            if within or base in homes.holders:
                homes.arrays[index] = value
                continue
            own_base = present.locations[(present.specs[own].view or (own,))[0]]
            is_taken = location in taken or own_base in taken
            # Format 1 stored tied weights and views as copies.
            if is_taken and (self._changes or (location in taken and not place.is_in_object)):
                continue
            homes.arrays[index], homes.holders[base] = value, index
            # The rest may be the script's data, unless training has been seen to write here.
            whole = whole_of(value)
            is_part = covered[whole] < whole[1] and place.path not in written
            if is_taken or (is_part and not place.is_in_object and not _is_parameter(value)):
                homes.read_only.add(index)
            elif location.nbytes and can_hold(value, specs[index]):
                taken.add(location)

    def _are_equal(self, a: Any, b: Any) -> bool:
        match a, b:
            case ["array", int(first)], ["array", int(second)]:
                return self._block.equals(first, self._block.values(second))
            case list(), list():
                return len(a) == len(b) and all(map(self._are_equal, a, b))
        return bool(a == b)


def _is_parameter(x: Any) -> bool:
    return is_torch(x, "nn", "Parameter")
