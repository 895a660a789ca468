"""Chooses, for each part of a snapshot, its target: the script's object that takes its value."""

import copy
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from kungfu._frameworks._torch_tensors import is_module, is_parameter
from kungfu.elastic._snapshots._arrays import can_hold
from kungfu.elastic._snapshots._initial_values import InitialValues
from kungfu.elastic._snapshots._memory import allocation_of, locate
from kungfu.elastic._snapshots._outline import FlatFields, MutablePart, mutable_parts
from kungfu.elastic._snapshots._snapshot import Snapshot


@dataclass
class LoadTargets:
    """The targets of a snapshot's parts. A part with none is made anew."""

    # By the id of an outline.
    values: dict[int, Any] = field(default_factory=dict)
    same: dict[int, int] = field(default_factory=dict)  # the first outline of the same value
    settings: dict[int, dict[str, Any]] = field(default_factory=dict)
    # By the index of an array.
    arrays: dict[int, Any] = field(default_factory=dict)
    # Of arrays that are the same elements, the one whose target gets them.
    holders: dict[int, int] = field(default_factory=dict)
    read_only: set[int] = field(default_factory=set)  # serve only if they have the values already
    # What the script expects to find in its State afterwards.
    expected: list[tuple[MutablePart, Any]] = field(default_factory=list)


def rollback_targets(source: FlatFields) -> LoadTargets:
    """In a rollback, values go back to the very objects that they were taken from."""
    expected = [(part, source.value_of(part)) for part in mutable_parts(source.outlines)]
    return LoadTargets(source.values, arrays=dict(enumerate(source.arrays)), expected=expected)


class TargetMatcher:
    """Matches the parts of another process's snapshot with what stands at the same paths here.

    With `is_lagging`, this rank has trained to another commit than the snapshot's, so what it has
    bound since the start may not be the fields' any more.
    """

    def __init__(self, snapshot: Snapshot, initial: InitialValues, *, is_lagging: bool) -> None:
        self._outlines, self._buffer = snapshot.outlines, snapshot.buffer
        self._changes, self._initial = snapshot.changes, initial
        self._is_lagging, self._targets = is_lagging, LoadTargets()
        self._copied: tuple[str, ...] = ()  # how the paths within copied objects begin

    def match(self, present: FlatFields) -> LoadTargets:
        rebound = set(self._changes["rebound"] if self._changes else ())
        moved = set(self._changes["moved"] if self._changes else ())
        saved = {part.path: part for part in mutable_parts(self._outlines)}
        arrays, values = [], []
        # A value at several paths goes to the one where the script had put it.
        for own in sorted(mutable_parts(present.outlines), key=lambda part: part.path in moved):
            value, part = present.value_of(own), saved.get(own.path)
            if self._initial.is_initial(own.path, value):
                is_target = own.path not in rebound
            elif self._is_lagging:
                is_target = own.is_in_object or own.tag == "object" or is_parameter(value)
            else:
                is_target = True
            if is_target and own.field in self._outlines:
                self._targets.expected.append((own, value))
            if part is None or part.tag != own.tag:
                continue
            if own.tag != "array":
                values.append((not is_target, part, value))
            elif is_target:
                arrays.append((part, own.outline[1]))
        self._match_values(saved, sorted(values, key=lambda entry: entry[0]))
        self._match_arrays(arrays, present)
        return self._targets

    def _match_values(
        self, saved: dict[str, MutablePart], candidates: list[tuple[bool, MutablePart, Any]]
    ) -> None:
        """Gives each container or object to one saved value at most."""
        targets, changes = self._targets, self._changes
        for path, first in (changes["same"] if changes else {}).items():
            targets.same[id(saved[path].outline)] = id(saved[first].outline)
        taken: dict[int, Any] = {}
        for is_rebound, part, value in candidates:
            key = targets.same.get(id(part.outline), id(part.outline))
            if key in targets.values:
                continue
            rival = taken.get(id(value))
            if part.tag == "object":
                # Only the script can make one. A copy of an optimizer would train other weights.
                is_shared = rival and not changes and self._are_equal(rival, part.outline)
                if (rival and not is_shared) or (is_rebound and is_module(value)):
                    value, self._copied = copy.deepcopy(value), (*self._copied, f"{part.path}/")
                if changes:
                    own = self._initial.settings(part.path)
                    targets.settings[key] = own | changes["settings"][part.path]
            elif is_rebound or rival:
                continue
            targets.values[key], taken[id(value)] = value, part.outline

    def _match_arrays(self, candidates: list[tuple[MutablePart, int]], present: FlatFields) -> None:
        """Lets each stretch of this process's memory take one saved array at most."""
        targets, specs = self._targets, self._buffer.specs
        written = set(self._changes["written"] if self._changes else ())
        covered: Counter[tuple[int, int]] = Counter()
        for array, spec in zip(present.arrays, present.specs, strict=True):
            covered[allocation_of(array)] += 0 if spec.view else spec.nbytes
        # Where two would share memory, a whole comes before its parts, and a model's before others.
        candidates.sort(key=lambda x: (-present.specs[x[1]].nbytes, not x[0].is_in_object))
        taken, locations = set(), list(map(locate, present.arrays))
        for part, own in candidates:
            index, value, location = part.outline[1], present.arrays[own], locations[own]
            base, *within = specs[index].view or (index,)
            if index in targets.arrays or part.path.startswith(self._copied):
                continue
            if within or base in targets.holders:
                targets.arrays[index] = value
                continue
            own_base = locations[(present.specs[own].view or (own,))[0]]
            is_taken = location in taken or own_base in taken
            # Format 1 stored tied weights and views as copies.
            if is_taken and (self._changes or (location in taken and not part.is_in_object)):
                continue
            targets.arrays[index], targets.holders[base] = value, index
            # The rest may be the script's data, unless training has been seen to write here.
            allocation = allocation_of(value)
            is_slice = covered[allocation] < allocation[1] and part.path not in written
            if is_taken or (is_slice and not part.is_in_object and not is_parameter(value)):
                targets.read_only.add(index)
            elif value.nbytes and can_hold(value, specs[index]):
                taken.add(location)

    def _are_equal(self, a: Any, b: Any) -> bool:
        """Whether two of the snapshot's outlines stand for equal values."""
        match a, b:
            case ["array", int(first)], ["array", int(second)]:
                return self._buffer.equals(first, self._buffer.stored(second))
            case list(), list():
                return len(a) == len(b) and all(map(self._are_equal, a, b))
        return bool(a == b)
