"""Puts a value together from its outline, in the objects that the script already holds."""

import io
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import numpy as np

from kungfu.collective._arrays._dtypes import to_numpy
from kungfu.elastic import _generators
from kungfu.elastic._arrays import Block
from kungfu.elastic._kinds import kind_of
from kungfu.elastic._outline import Outliner


class Rebuilder:
    """With `origins`, values go back to the very objects that they were taken from.

    Without, they go to whatever stands in the same place now. No object is given two values.
    """

    def __init__(
        self, block: Block, origins: dict[int, Any], arrays: list[Any] | None, allow_pickle: bool
    ) -> None:
        self._allows_pickle = allow_pickle
        self._block, self._origins, self._homes = block, origins, arrays
        self._arrays: dict[int, Any] = {}
        self._taken: dict[int, Any] = {}
        # An object's load_state_dict may empty its own containers before it reads those given.
        self._lends_containers = True

    def build(self, outline: Any, present: Any) -> Any:
        if type(outline) is not list:
            return outline
        present = self._origins.get(id(outline), present)
        match outline:
            case ["array", index]:
                return self._array(index, present)
            case ["int", digits]:
                return int(digits, 16)
            case ["scalar", dtype, data]:
                return np.frombuffer(data, to_numpy(dtype))[0]
            case ["list", items]:
                return self._move(self._each(items, present), present)
            case ["tuple", items]:
                return tuple(self._each(items, present))
            case ["set", items]:
                return self._move(set(self._each(items, None)), present)
            case ["frozenset", items]:
                return frozenset(self._each(items, None))
            case ["deque", items, limit]:
                return self._move(deque(self._each(items, None), limit), present)
            case ["counter", keys, values]:
                return self._move(Counter(self._mapping(keys, values, present)), present)
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["random", family, state]:
                is_usable = _generators.family_of(present) == family and self._is_free(present)
                target = present if is_usable else _generators.make(family)
                _generators.set_state(target, self.build(state, None))
                return target
            case ["named", kind, items]:
                return self.build(kind, None)._make(self._each(items, present))
            case ["dict", keys, values]:
                return self._move(self._mapping(keys, values, present), present)
            case ["ordered", keys, values, attributes]:
                ordered = self._move(OrderedDict(self._mapping(keys, values, present)), present)
                vars(ordered).update(self.build(attributes, None))
                return ordered
            case ["object", state]:
                return self._object(state, present)
            case ["pickle", data, indices]:
                value = self._unpickle(data, indices, present)
                # Other containers are pickled only if they contain themselves, which a move breaks.
                is_movable = isinstance(value, defaultdict | bytearray)
                return self._move(value, present) if is_movable else value
        raise ValueError(f"{outline[:1]} is no part of a State's outline")

    def _each(self, outlines: list[Any], present: Any) -> list[Any]:
        others = chain(present if isinstance(present, list | tuple) else (), repeat(None))
        return list(map(self.build, outlines, others))

    def _mapping(self, keys: list[Any], values: list[Any], present: Any) -> dict[Any, Any]:
        others = present if isinstance(present, dict) else {}
        pairs = zip(self._each(keys, None), values, strict=True)
        return {key: self.build(value, others.get(key)) for key, value in pairs}

    def _array(self, index: int, present: Any) -> Any:
        if index not in self._arrays:
            target = present if self._homes is None else self._homes[index]
            self._arrays[index] = self._block.pour(index, target if self._take(target) else None)
        return self._arrays[index]

    def _object(self, state: Any, present: Any) -> Any:
        if (kind := kind_of(present)) is None:
            raise TypeError(
                "it is the state of an object with load_state_dict(), but this rank has a "
                f"{type(present).__name__} in its place"
            )
        before, self._lends_containers = self._lends_containers, False
        kind.load(present, self.build(state, kind.save(present) if self._homes is None else None))
        self._lends_containers = before
        return present

    def _unpickle(self, data: bytes, indices: list[int], present: Any) -> Any:
        if not self._allows_pickle:
            raise ValueError("it holds a pickle, which needs allow_pickle=True")
        found = Outliner()
        if indices and self._homes is None:
            with suppress(TypeError):
                found.field("", present)
        arrays = list(map(self._array, indices, chain(found.arrays, repeat(None))))

        class Reader(pickle.Unpickler):
            def persistent_load(self, position: int) -> Any:
                return arrays[position]

        return Reader(io.BytesIO(data)).load()

    def _take(self, target: Any) -> bool:
        is_free = id(target) not in self._taken
        self._taken[id(target)] = target
        return is_free

    def _is_free(self, present: Any) -> bool:
        # A rollback meets an object twice only if it was in two places, with the same contents.
        return self._homes is not None or self._take(present)

    def _move(self, value: Any, present: Any) -> Any:
        """Returns `present` with the contents of `value`, if it is of a type that allows that."""
        if type(present) is not type(value) or not self._lends_containers:
            return value
        if not self._is_free(present) or getattr(value, "maxlen", 0) != getattr(
            present, "maxlen", 0
        ):
            return value
        if isinstance(value, dict | set) and _is_standard(value):
            present.clear()
            present.update(value)
        elif isinstance(value, list | deque | bytearray) and _is_standard(value):
            present.clear()
            present.extend(value)
        else:
            return value
        return present


def _is_standard(container: Any) -> bool:
    """A script's own subclass may hold more than its items."""
    return type(container).__module__ in ("builtins", "collections")
