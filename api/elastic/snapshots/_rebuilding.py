"""Puts a snapshot's values together from their outlines, in the homes that were chosen for them."""

import io
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from kungfu._frameworks._torch_tensors import constant, put_together
from kungfu.collective.arrays import to_numpy
from kungfu.elastic.snapshots import _generators
from kungfu.elastic.snapshots._arrays import Block, can_hold, spec_of, view_of
from kungfu.elastic.snapshots._memory import locate
from kungfu.elastic.snapshots._objects._adapters import Kind, kind_of
from kungfu.elastic.snapshots._objects._modules import is_torch
from kungfu.elastic.snapshots._targets import Homes

_CUSTOM_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__new__")


class Loading(NamedTuple):
    """An object, and what it has yet to be given."""

    kind: Kind
    thing: Any
    state: Any
    settings: dict[str, Any] | None
    tensors: dict[int, Any]


class Rebuilder:
    def __init__(self, block: Block, homes: Homes, allow_pickle: bool) -> None:
        self._block, self._homes, self._allows_pickle = block, homes, allow_pickle
        self.loadings: list[Loading] = []
        self._values: dict[int, Any] = {}
        self._arrays: dict[int, Any] = {}
        # An object's load_state_dict may empty its own containers before it reads those given.
        self._lends_containers = True
        # These come first, since they decide what the homes that share their memory hold.
        for base, spec in enumerate(block.specs):
            index = homes.holders.get(base, base)
            home = homes.arrays.get(index)
            if spec.view is None and index not in homes.read_only and can_hold(home, spec):
                self._arrays[index] = block.pour(index, home)

    def build(self, outline: Any) -> Any:
        if type(outline) is not list:
            return outline
        key = self._homes.same.get(id(outline), id(outline))
        if key not in self._values:
            self._values[key] = self._make(outline, key)
        return self._values[key]

    def built(self, outline: list[Any]) -> Any:
        if outline[0] == "array":
            return self._arrays.get(outline[1])
        return self._values.get(self._homes.same.get(id(outline), id(outline)))

    def _make(self, outline: list[Any], key: int) -> Any:
        home = self._homes.values.get(key)
        match outline:
            case ["array", index]:
                return self._array(index)
            case ["int", digits]:
                return int(digits, 16)
            case ["scalar", dtype, data]:
                return np.frombuffer(data, to_numpy(dtype))[0]
            case ["list", items]:
                return self._move(self._each(items), home)
            case ["tuple", items]:
                return tuple(self._each(items))
            case ["set", items]:
                return self._move(set(self._each(items)), home)
            case ["frozenset", items]:
                return frozenset(self._each(items))
            case ["deque", items, limit]:
                return self._move(deque(self._each(items), limit), home)
            case ["counter", keys, values]:
                return self._move(Counter(self._mapping(keys, values)), home)
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["random", family, state]:
                target = home if _generators.family_of(home) == family else _generators.make(family)
                _generators.set_state(target, self.build(state))
                return target
            case ["named", kind, items]:
                return self.build(kind)._make(self._each(items))
            case ["dict", keys, values]:
                return self._move(self._mapping(keys, values), home)
            case ["ordered", keys, values, attributes]:
                ordered = self._move(OrderedDict(self._mapping(keys, values)), home)
                vars(ordered).update(self.build(attributes))
                return ordered
            case ["object", state, *others]:
                return self._object(home, state, others, self._homes.settings.get(key))
            case ["tensor", form, parts]:
                value = put_together(form, self._each(parts))
                return _move_tensor(value, home) if self._lends_containers else value
            case ["torch", "constant", name]:
                return constant(name)
            case ["torch", "Size" | "device" as name, value]:
                import torch

                return getattr(torch, name)(value)
            case ["pickle", data, indices]:
                value = self._unpickle(data, indices)
                # Other containers are pickled only if they contain themselves, which a move breaks.
                is_movable = not isinstance(value, list | dict | set | deque)
                return (
                    self._move(value, home) if is_movable or type(value) is defaultdict else value
                )
        raise ValueError(f"{str(outline[:1])[:80]} is no part of a State's outline")

    def _each(self, outlines: list[Any]) -> list[Any]:
        return list(map(self.build, outlines))

    def _mapping(self, keys: list[Any], values: list[Any]) -> dict[Any, Any]:
        return dict(zip(self._each(keys), self._each(values), strict=True))

    def _array(self, index: int) -> Any:
        if index not in self._arrays:
            self._arrays[index] = self._make_array(index)
        return self._arrays[index]

    def _make_array(self, index: int) -> Any:
        block, home = self._block, self._homes.arrays.get(index)
        spec = block.specs[index]
        base = spec.view[0] if spec.view else index
        if (holder := self._homes.holders.get(base, base)) == index:
            return home if block.equals(index, home) else block.pour(index, None)
        view = view_of(self._array(holder), spec)
        if view is not None and spec_of(home) is not None and locate(home) == locate(view):
            return home
        # A parameter stays the object that its optimizer has.
        is_parameter = is_torch(home, "nn", "Parameter")
        return block.pour(index, home) if view is None or is_parameter else view

    def _object(self, home: Any, state: Any, others: list[Any], settings: Any) -> Any:
        if (kind := kind_of(home)) is None:
            raise TypeError(
                "it is the state of an object with load_state_dict(), but this rank has no such "
                "object in its place"
            )
        before, self._lends_containers = self._lends_containers, False
        state, tensors, *_ = *self._each([state, *others]), None
        self._lends_containers = before
        self.loadings.append(Loading(kind, home, state, settings, tensors or {}))
        return home

    def _unpickle(self, data: bytes, indices: list[int]) -> Any:
        if not self._allows_pickle:
            raise ValueError("it holds a pickle, which needs allow_pickle=True")
        reader = _Unpickler(io.BytesIO(data))
        reader.arrays = list(map(self._array, indices))
        return reader.load()

    def _move(self, value: Any, home: Any) -> Any:
        """Returns `home` with the contents of `value`, if it is of a type that allows that."""
        kind = type(value)
        if type(home) is not kind or home is value or not self._lends_containers:
            return value
        if kind in (dict, Counter, OrderedDict, defaultdict, set):
            home.clear()
            home.update(value)
        elif kind in (list, bytearray) or (kind is deque and home.maxlen == value.maxlen):
            home.clear()
            home.extend(value)
        elif kind is SimpleNamespace:
            self._move(vars(value), vars(home))
        elif _is_only_attributes(kind):
            # Shared and not copied, since they may refer to `value`.
            object.__setattr__(home, "__dict__", vars(value))
        else:
            return value
        return home


class _Unpickler(pickle.Unpickler):
    arrays: list[Any]

    def persistent_load(self, position: int) -> Any:
        return self.arrays[position]


def _is_only_attributes(kind: type) -> bool:
    has_custom = any(
        getattr(kind, x, None) is not getattr(object, x, None) for x in _CUSTOM_PICKLING
    )
    return bool(kind.__dictoffset__) and not has_custom and not getattr(kind, "__slots__", ())


def _move_tensor(value: Any, home: Any) -> Any:
    facts = ("layout", "dtype", "is_nested", "is_meta")
    if home is not None and all(getattr(home, x) == getattr(value, x) for x in facts):
        # Some forms refuse another number of entries.
        with suppress(RuntimeError), sys.modules["torch"].no_grad():
            if home.shape == value.shape:
                home.copy_(value)
                return home
    return value
