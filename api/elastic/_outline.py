"""Takes a value apart into arrays and an outline. The outline is part of the checkpoint format.

None, bool, float, str, bytes and 64-bit int stand for themselves. Anything else is a list:

    ["int", hex]                        ["list" or "tuple", outlines]
    ["scalar", dtype, bytes]            ["dict", keys, values]
    ["array", index]                    ["ordered", keys, values, attributes]
    ["object", state]                   ["pickle", bytes, indices of its arrays]
    ["named", class, outlines]          ["set" or "frozenset", outlines]
    ["complex", real, imaginary]        ["counter", keys, values]
    ["random", family, state]           ["deque", outlines, maximum length]
"""

import io
import pickle
from collections import Counter, OrderedDict, deque
from typing import Any

import numpy as np

from kungfu.collective._arrays._dtypes import from_numpy
from kungfu.elastic import _generators
from kungfu.elastic._arrays import Spec, spec_of
from kungfu.elastic._kinds import Kind, kind_of

SCALARS = frozenset([type(None), bool, float, str, bytes, int])
_INTEGERS = range(-(2**63), 2**63)


class Outliner:
    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.specs: list[Spec] = []
        self.objects: dict[int, tuple[Kind, Any]] = {}
        # What each outline was made from, by the outline's id.
        self.origins: dict[int, Any] = {}
        self.pickled: dict[str, str] = {}  # by field, the type of a part that needed pickle
        self._field = ""
        self._indices: dict[int, int] = {}
        self._made: list[Any] = []  # so that no id is used twice
        self._open: set[int] = set()

    def field(self, name: str, value: Any) -> Any:
        self._field = name
        try:
            try:
                return self._outline(value)
            except RecursionError:
                self._open.clear()
                return self._note(self._pickle(value), value)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise TypeError(
                f"State cannot keep the field {name!r}: {error}. A field holds numbers, arrays, "
                "containers, objects with state_dict() and load_state_dict(), or what pickle "
                "accepts. Keep files, locks, loaders and lambdas outside the State."
            ) from error

    def _outline(self, x: Any) -> Any:
        if type(x) in SCALARS:
            return x if type(x) is not int or x in _INTEGERS else ["int", hex(x)]
        if id(x) in self._open:
            raise RecursionError("it contains itself")
        self._open.add(id(x))
        outline = self._take_apart(x)
        self._open.remove(id(x))
        return self._note(outline, x)

    def _note(self, outline: Any, x: Any) -> Any:
        self.origins[id(outline)] = x
        self._made.append(outline)
        return outline

    def _take_apart(self, x: Any) -> list[Any]:
        kind = type(x)
        if kind in (list, tuple, set, frozenset):
            return [kind.__name__, self._each(x)]
        if kind is dict or kind is Counter:
            return [kind.__name__.lower(), self._each(x), self._each(x.values())]
        if kind is OrderedDict:
            return ["ordered", self._each(x), self._each(x.values()), self._outline(vars(x))]
        if (index := self.index_of(x)) is not None:
            return ["array", index]
        if isinstance(x, np.number | np.bool_):
            return ["scalar", from_numpy(x.dtype).name, x.tobytes()]
        if kind is deque:
            return ["deque", self._each(x), x.maxlen]
        if kind is complex:
            return ["complex", x.real, x.imag]
        if (family := _generators.family_of(x)) is not None:
            return ["random", family, self._outline(_generators.state_of(x))]
        if (keeper := kind_of(x)) is not None:
            self.objects[id(x)] = keeper, x
            return ["object", self._outline(keeper.save(x))]
        if isinstance(x, tuple) and hasattr(kind, "_make"):
            return ["named", self._pickle(kind), self._each(x)]
        return self._pickle(x)

    def _each(self, values: Any) -> list[Any]:
        items = list(values)
        # A long history of losses or indices should not cost a call for each entry.
        kinds = set(map(type, items))
        if kinds <= SCALARS - {int}:
            return items
        if kinds == {int} and min(items) in _INTEGERS and max(items) in _INTEGERS:
            return items
        return [self._outline(item) for item in items]

    def index_of(self, x: Any) -> int | None:
        if (index := self._indices.get(id(x))) is None and (spec := spec_of(x)) is not None:
            index = self._indices[id(x)] = len(self.arrays)
            self.arrays.append(x)
            self.specs.append(spec)
        return index

    def _pickle(self, x: Any) -> list[Any]:
        self.pickled[self._field] = (x if isinstance(x, type) else type(x)).__name__
        indices: list[int] = []
        index_of = self.index_of

        class Writer(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if type(part) in SCALARS or (index := index_of(part)) is None:
                    return None
                indices.append(index)
                return len(indices) - 1

        data = io.BytesIO()
        Writer(data, protocol=5).dump(x)
        return ["pickle", data.getvalue(), indices]
