"""Takes a value apart into arrays and an outline. The outline is part of the checkpoint format.

None, bool, float, str, bytes and 64-bit int stand for themselves. Anything else is a list:

    ["int", hex]                        ["list" or "tuple", outlines]
    ["scalar", dtype, bytes]            ["dict", keys, values]
    ["array", index]                    ["ordered", keys, values, attributes]
    ["object", state, other tensors]    ["pickle", bytes, indices of its arrays]
    ["named", class, outlines]          ["set" or "frozenset", outlines]
    ["complex", real, imaginary]        ["counter", keys, values]
    ["random", family, state]           ["deque", outlines, maximum length]
    ["tensor", form, outlines]          ["torch", type, value]

    array    its index in the header's `arrays`
    scalar   a NumPy scalar
    dict     like "counter" and "ordered", with two lists of outlines. An OrderedDict's attributes
             are the outline of a dict
    object   the outline of what its adapter saves, usually `state_dict()`. Then nil, or that of a
             dict of an optimizer's parameters that no field holds, by position
    named    a named tuple, whose class is a "pickle" outline
    pickle   its persistent ids are positions in its list of indices
    random   a generator's family (`_generators`), and the outline of its state
    tensor   a sparse, quantized, nested, MKL-DNN or meta tensor, as `take_apart` gives it
    torch    "Size" and a list, "device" and a string, or "constant" and a name such as "float32"
"""

import io
import pickle
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kungfu._frameworks._torch_tensors import constant_name, take_apart
from kungfu.elastic._data._weighting import ZERO_WEIGHT
from kungfu.elastic._snapshots import _generators
from kungfu.elastic._snapshots._adapters import ObjectAdapter, ParameterNames, adapter_for
from kungfu.elastic._snapshots._arrays import ArraySpec, spec_of
from kungfu.elastic._snapshots._memory import find_views
from kungfu.transport.arrays import from_numpy

_SCALARS_OF_ANY_SIZE = frozenset([type(None), bool, float, str, bytes])
_SCALARS = _SCALARS_OF_ANY_SIZE | {int}
_INTEGERS = range(-(2**63), 2**63)


class FlatFields:
    """Some fields, taken apart into outlines and a list of arrays. It copies no array.

    If `fields` are only some of a State's, `every_field` says which parameters the State holds.
    """

    def __init__(
        self, fields: Mapping[str, Any], every_field: Mapping[str, Any] | None = None
    ) -> None:
        self.arrays: list[Any] = []
        self.specs: list[ArraySpec] = []
        self.adapters: dict[int, ObjectAdapter] = {}  # by the id of their object
        self.values: dict[int, Any] = {}  # by the id of their outline; arrays are not here
        self.pickled: dict[str, str] = {}  # by field, the type of a part that needed pickle
        self._field = ""
        self._parameters = ParameterNames(every_field or fields)
        self._indices: dict[int, int] = {}  # by the id of their array
        self._ancestors: set[int] = set()
        self.outlines = {name: self._outline_field(name, value) for name, value in fields.items()}
        for index, view in find_views(self.arrays).items():
            self.specs[index] = self.specs[index]._replace(view=view)

    def parts(self) -> Iterator[tuple["MutablePart", Any]]:
        """Each part that can be changed in place, with the script's object for it."""
        for part in mutable_parts(self.outlines):
            outline = part.outline
            yield part, self.arrays[outline[1]] if part.tag == "array" else self.values[id(outline)]

    def _outline_field(self, name: str, value: Any) -> Any:
        self._field = name
        try:
            try:
                return self._outline(value)
            except RecursionError:
                self._ancestors.clear()
                return self._pickle(value)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise TypeError(
                f"State cannot keep the field {name!r}: {error}. A field holds numbers, arrays, "
                "containers, objects with state_dict() and load_state_dict(), or what pickle "
                "accepts. Keep files, locks, loaders and lambdas outside the State."
            ) from error

    def _outline(self, x: Any) -> Any:
        if type(x) in _SCALARS:
            return x if type(x) is not int or x in _INTEGERS else ["int", hex(x)]
        if x is ZERO_WEIGHT:
            return 0.0
        if (index := self._index_of(x)) is not None:
            return ["array", index]
        if id(x) in self._ancestors:
            raise RecursionError("it contains itself")
        self._ancestors.add(id(x))
        outline = self._take_apart(x)
        self._ancestors.remove(id(x))
        self.values[id(outline)] = x
        return outline

    def _take_apart(self, x: Any) -> list[Any]:
        kind = type(x)
        if kind in (list, tuple, set, frozenset):
            return [kind.__name__, self._each(x)]
        if kind is dict or kind is Counter:
            return [kind.__name__.lower(), self._each(x), self._each(x.values())]
        if kind is OrderedDict:
            return ["ordered", self._each(x), self._each(x.values()), self._outline(vars(x))]
        if isinstance(x, np.number | np.bool_):
            return ["scalar", from_numpy(x.dtype).name, x.tobytes()]
        if kind is deque:
            return ["deque", self._each(x), x.maxlen]
        if kind is complex:
            return ["complex", x.real, x.imag]
        if (family := _generators.family_of(x)) is not None:
            return ["random", family, self._outline(_generators.state_of(x))]
        if (adapter_class := adapter_for(x)) is not None:
            adapter = self.adapters[id(x)] = adapter_class(x, self._parameters)
            return ["object", *self._each([adapter.save(), adapter.extra_tensors or None])]
        if (torch := sys.modules.get("torch")) is not None:
            if isinstance(x, torch.Tensor):
                form, parts = take_apart(x)
                return ["tensor", form, self._each(parts)]
            if kind is torch.Size or kind is torch.device:
                return ["torch", kind.__name__, list(x) if kind is torch.Size else str(x)]
            if (name := constant_name(x)) is not None:
                return ["torch", "constant", name]
        if isinstance(x, tuple) and hasattr(kind, "_make"):
            return ["named", self._pickle(kind), self._each(x)]
        return self._pickle(x)

    def _each(self, values: Any) -> list[Any]:
        items = list(values)
        # A long history of losses or indices should not cost a call for each entry.
        kinds = set(map(type, items))
        if kinds <= _SCALARS_OF_ANY_SIZE:
            return items
        if kinds == {int} and min(items) in _INTEGERS and max(items) in _INTEGERS:
            return items
        return [self._outline(item) for item in items]

    def _index_of(self, x: Any) -> int | None:
        """Its index in `arrays`, to which it is added if need be. None if it is no array."""
        if (index := self._indices.get(id(x))) is None and (spec := spec_of(x)) is not None:
            index = self._indices[id(x)] = len(self.arrays)
            self.arrays.append(x)
            self.specs.append(spec)
        return index

    def _pickle(self, x: Any) -> list[Any]:
        self.pickled[self._field] = (x if isinstance(x, type) else type(x)).__name__
        data = io.BytesIO()
        writer = _ArrayPickler(data, self._index_of)
        writer.dump(x)
        outline = ["pickle", data.getvalue(), writer.indices]
        self.values[id(outline)] = x
        return outline


class _ArrayPickler(pickle.Pickler):
    """Leaves arrays out of the pickle, so that they are stored and loaded as others are."""

    def __init__(self, file: io.BytesIO, index_of: Callable[[Any], int | None]) -> None:
        super().__init__(file, protocol=5)
        self.indices: list[int] = []
        self._index_of = index_of

    def persistent_id(self, part: Any) -> int | None:
        if type(part) in _SCALARS or (index := self._index_of(part)) is None:
            return None
        self.indices.append(index)
        return len(self.indices) - 1


class MutablePart(NamedTuple):
    """A part of a field that can be changed in place: an array, a container or an object."""

    field: str
    path: str  # such as "pool/'a'/0", the same in every process
    outline: list[Any]
    is_in_object: bool  # which takes it in `load_state_dict`

    @property
    def tag(self) -> Any:
        return self.outline[0]


def mutable_parts(outlines: Mapping[str, Any]) -> Iterator[MutablePart]:
    for field, outline in outlines.items():
        yield from _walk(field, field, outline, False)


def _walk(field: str, path: str, outline: Any, is_in_object: bool) -> Iterator[MutablePart]:
    part = MutablePart(field, path, outline, is_in_object)
    children: Any = ()
    match outline:
        case ["array" | "tensor" | "random", *_]:
            yield part
        case ["object", state, *_]:
            yield part
            children, is_in_object = [("", state)], True
        case ["pickle", _, indices]:
            yield part
            children = enumerate(["array", index] for index in indices)
        case ["tuple", items] | ["named", _, items]:
            children = enumerate(items)
        case ["list" | "deque" | "set" | "dict" | "counter" | "ordered" as kind, items, *rest]:
            # An object makes its own anew for each `state_dict`.
            if not is_in_object:
                yield part
            if kind in ("list", "deque"):
                children = enumerate(items)
            elif kind != "set":
                children = zip(items, rest[0], strict=True)
    for key, child in children:
        if type(child) is list:
            yield from _walk(field, f"{path}/{key!r}", child, is_in_object)
