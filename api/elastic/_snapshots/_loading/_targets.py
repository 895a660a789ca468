"""Chooses, for each part of a snapshot, its target: the script's object that takes its value."""

import copy
from collections import Counter
from typing import Any

from kungfu._frameworks._torch_tensors import is_module, is_parameter
from kungfu.elastic._snapshots._arrays import can_hold
from kungfu.elastic._snapshots._initial_values import InitialValues
from kungfu.elastic._snapshots._memory import allocation_of, locate
from kungfu.elastic._snapshots._outline import FlatFields, MutablePart, mutable_parts
from kungfu.elastic._snapshots._snapshot import Snapshot


class LoadTargets:
    """The targets of a snapshot's parts. A part with none is made anew.

    In a rollback, values go back to the very objects that they were taken from. Another process's
    go to what stands at the same paths here. With `is_lagging`, this rank has trained to another
    commit than the snapshot's, so what it has bound since the start may not be the fields' now.
    """

    def __init__(
        self, snapshot: Snapshot, present: FlatFields, initial: InitialValues, is_lagging: bool
    ) -> None:
        self._snapshot, self._changes, self._initial = snapshot, snapshot.changes, initial
        self._copied: tuple[str, ...] = ()  # how the paths within copied objects begin
        # By the id of an outline.
        self.values: dict[int, Any] = {}
        self.same: dict[int, int] = {}  # the first outline of the same value
        self.settings: dict[int, dict[str, Any]] = {}
        # By the index of an array.
        self.arrays: dict[int, Any] = {}
        self.holders: dict[int, int] = {}  # of arrays that are the same, whose target gets them
        self.read_only: set[int] = set()  # serve only if they have the values already
        # What the script expects to find in its State afterwards.
        self.expected: list[tuple[MutablePart, Any]] = []
        if present is snapshot.source:
            self.values, self.arrays = present.values, dict(enumerate(present.arrays))
            self.expected += present.parts()
        else:
            self._match(present, is_lagging)

    def key_of(self, outline: list[Any]) -> int:
        return self.same.get(id(outline), id(outline))

    def _match(self, present: FlatFields, is_lagging: bool) -> None:
        rebound, moved = set(self._changes.rebound), set(self._changes.moved)
        saved = {part.path: part for part in mutable_parts(self._snapshot.outlines)}
        for path, first in self._changes.same.items():
            self.same[id(saved[path].outline)] = id(saved[first].outline)
        arrays, values = [], []
        # A value at several paths goes to the one where the script had put it.
        for own, value in sorted(present.parts(), key=lambda x: x[0].path in moved):
            if self._initial.is_initial(own.path, value):
                is_target = own.path not in rebound
            else:
                is_of_object = own.is_in_object or own.tag == "object" or is_parameter(value)
                is_target = is_of_object or not is_lagging
            if is_target and own.field in self._snapshot.outlines:
                self.expected.append((own, value))
            if (part := saved.get(own.path)) is None or part.tag != own.tag:
                continue
            if own.tag != "array":
                values.append((not is_target, part, value))
            elif is_target:
                arrays.append((part, own.outline[1]))
        self._match_values(sorted(values, key=lambda entry: entry[0]))
        self._match_arrays(arrays, present)

    def _match_values(self, candidates: list[tuple[bool, MutablePart, Any]]) -> None:
        """Gives each container or object to one saved value at most."""
        is_format_1 = self._snapshot.is_format_1
        taken: dict[int, Any] = {}
        for is_rebound, part, value in candidates:
            if (key := self.key_of(part.outline)) in self.values:
                continue
            rival = taken.get(id(value))
            if part.tag == "object":
                # Only the script can make one. A copy of an optimizer would train other weights.
                is_shared = rival and is_format_1 and self._are_equal(rival, part.outline)
                if (rival and not is_shared) or (is_rebound and is_module(value)):
                    value, self._copied = copy.deepcopy(value), (*self._copied, f"{part.path}/")
                if not is_format_1:
                    own = self._initial.settings(part.path)
                    self.settings[key] = own | self._changes.settings[part.path]
            elif is_rebound or rival:
                continue
            self.values[key], taken[id(value)] = value, part.outline

    def _match_arrays(self, candidates: list[tuple[MutablePart, int]], present: FlatFields) -> None:
        """Lets each stretch of this process's memory take one saved array at most."""
        specs, written = self._snapshot.buffer.specs, set(self._changes.written)
        covered: Counter[tuple[int, int]] = Counter()
        for array, spec in zip(present.arrays, present.specs, strict=True):
            covered[allocation_of(array)] += 0 if spec.view else spec.nbytes
        # Where two would share memory, a whole comes before its parts, and a model's before others.
        candidates.sort(key=lambda x: (-present.specs[x[1]].nbytes, not x[0].is_in_object))
        taken, locations = set(), list(map(locate, present.arrays))
        for part, own in candidates:
            index, value, location = part.outline[1], present.arrays[own], locations[own]
            base, *within = specs[index].view or (index,)
            if index in self.arrays or part.path.startswith(self._copied):
                continue
            if within or base in self.holders:
                self.arrays[index] = value
                continue
            own_base = locations[(present.specs[own].view or (own,))[0]]
            is_taken = location in taken or own_base in taken
            # Format 1 stored tied weights and views as copies.
            is_copy = self._snapshot.is_format_1 and (part.is_in_object or location not in taken)
            if is_taken and not is_copy:
                continue
            self.arrays[index], self.holders[base] = value, index
            # The rest may be the script's data, unless training has been seen to write here.
            allocation = allocation_of(value)
            is_slice = covered[allocation] < allocation[1] and part.path not in written
            if is_taken or (is_slice and not part.is_in_object and not is_parameter(value)):
                self.read_only.add(index)
            elif value.nbytes and can_hold(value, specs[index]):
                taken.add(location)

    def _are_equal(self, a: Any, b: Any) -> bool:
        """Whether two of the snapshot's outlines stand for equal values."""
        match a, b:
            case ["array", int(first)], ["array", int(second)]:
                return self._snapshot.buffer.equals(first, self._snapshot.buffer.stored(second))
            case list(), list():
                return len(a) == len(b) and all(map(self._are_equal, a, b))
        return bool(a == b)
