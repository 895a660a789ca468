"""Loads a snapshot, by building values from their outlines, in their targets."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from kungfu._frameworks._torch_tensors import constant, is_parameter, put_together
from kungfu.elastic._snapshots import _generators
from kungfu.elastic._snapshots._adapters import ObjectAdapter, ParameterNames, adapter_for
from kungfu.elastic._snapshots._arrays import can_hold, empty_tensor, spec_of, view_of
from kungfu.elastic._snapshots._initial_values import InitialValues
from kungfu.elastic._snapshots._loading._stale import StaleObject
from kungfu.elastic._snapshots._loading._targets import LoadTargets
from kungfu.elastic._snapshots._loading._unpickling import unpickle
from kungfu.elastic._snapshots._memory import locate
from kungfu.elastic._snapshots._outline import FlatFields, mutable_parts
from kungfu.elastic._snapshots._snapshot import Snapshot
from kungfu.transport.arrays import to_numpy

_CONTAINERS = {kind.__name__.lower(): kind for kind in (list, tuple, set, frozenset, dict, Counter)}
_CUSTOM_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__new__")


def load_snapshot(
    snapshot: Snapshot,
    fields: dict[str, Any],
    initial: InitialValues,
    stale: list[StaleObject],
    *,
    allow_pickle: bool = True,
    is_training: bool = True,
    is_lagging: bool = False,
) -> dict[str, Any]:
    """Changes the script's objects in place, and returns the values to which to bind the fields.

    It adds to `stale` those objects that it had to replace.
    """
    if not snapshot.outlines:
        return {}
    present = snapshot.source if snapshot.source.outlines else FlatFields(fields)
    for adapter in snapshot.source.adapters.values():
        adapter.restore_settings()
    with _naming_in_errors("its fields"):
        targets = LoadTargets(snapshot, present, initial, is_lagging)
    with _naming_in_errors("its arrays"):
        rebuilder = _Rebuilder(snapshot, targets, allow_pickle)
    values, pending = {}, {}
    for name, outline in snapshot.outlines.items():
        with _naming_in_errors(f"the field {name!r}"):
            values[name] = rebuilder.build(outline)
        pending[name], rebuilder.pending = rebuilder.pending, []
    # Only now, since an optimizer needs the parameters of any field.
    parameters = ParameterNames(fields | values)
    for name, loads in pending.items():
        with _naming_in_errors(f"the field {name!r}"):
            for adapter_class, target, state, extra_tensors, settings in loads:
                adapter = adapter_class(target, parameters)
                if settings is not None:
                    adapter.apply_settings(settings, is_training=is_training)
                adapter.load_extra_tensors(extra_tensors)
                adapter.load(state)
    built = {x.path: rebuilder.built(x.outline) for x in mutable_parts(snapshot.outlines)}
    kept = set(map(_identity, built.values()))
    for part, old in targets.expected:
        if not (part.is_in_object or part.tag == "object" or _identity(old) in kept):
            stale.append(StaleObject(part.field, old, built.get(part.path)))
    return values


class _Rebuilder:
    """Builds the value of each outline. It leaves objects with adapters in `pending`."""

    def __init__(self, snapshot: Snapshot, targets: LoadTargets, allow_pickle: bool) -> None:
        self._buffer, self._targets = snapshot.buffer, targets
        self._allows_pickle, self._version = allow_pickle, snapshot.version
        self.pending: list[tuple[type[ObjectAdapter], Any, Any, Any, Any]] = []
        self._values: dict[int, Any] = {}
        self._arrays = {index: empty_tensor(self._buffer.specs[index]) for index in snapshot.late}
        # An object's load_state_dict may empty its own containers before it reads those given.
        self._may_refill = True
        # These come first, since they decide what the targets that share their memory hold.
        for base, spec in enumerate(self._buffer.specs):
            index = targets.holders.get(base, base)
            target = targets.arrays.get(index)
            if spec.view is None and index not in targets.read_only and can_hold(target, spec):
                known = snapshot.unchanged.get(base)
                is_same = known is not None and locate(known) == locate(target)
                self._arrays[index] = target if is_same else self._buffer.copy_to(index, target)

    def build(self, outline: Any) -> Any:
        if type(outline) is not list:
            return outline
        if (key := self._targets.key_of(outline)) not in self._values:
            self._values[key] = self._make(outline, key)
        return self._values[key]

    def built(self, outline: list[Any]) -> Any:
        """The value that an outline was given, or None."""
        if outline[0] == "array":
            return self._arrays.get(outline[1])
        return self._values.get(self._targets.key_of(outline))

    def _make(self, outline: list[Any], key: int) -> Any:
        target = self._targets.values.get(key)
        match outline:
            case ["array", index]:
                return self._array(index)
            case ["int", digits]:
                return int(digits, 16)
            case ["scalar", dtype, data]:
                return np.frombuffer(data, to_numpy(dtype))[0]
            case ["list" | "tuple" | "set" | "frozenset" as kind, items]:
                return self._refill(_CONTAINERS[kind](self._each(items)), target)
            case ["deque", items, limit]:
                return self._refill(deque(self._each(items), limit), target)
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["random", family, state]:
                if _generators.family_of(target) != family:
                    target = _generators.make(family)
                _generators.set_state(target, self.build(state))
                return target
            case ["named", kind, items]:
                return self.build(kind)._make(self._each(items))
            case ["dict" | "counter" as kind, keys, values]:
                return self._refill(_CONTAINERS[kind](self._mapping(keys, values)), target)
            case ["ordered", keys, values, attributes]:
                ordered = self._refill(OrderedDict(self._mapping(keys, values)), target)
                vars(ordered).update(self.build(attributes))
                return ordered
            case ["object", state, *others]:
                return self._object(target, state, others, self._targets.settings.get(key))
            case ["tensor", form, parts]:
                value = put_together(form, self._each(parts))
                return _refill_tensor(value, target) if self._may_refill else value
            case ["torch", "constant", name]:
                return constant(name)
            case ["torch", "Size" | "device" as name, value]:
                import torch

                return getattr(torch, name)(value)
            case ["pickle", data, indices]:
                if not self._allows_pickle:
                    raise ValueError("it holds a pickle, which needs allow_pickle=True")
                arrays = list(map(self._array, indices))
                value = unpickle(data, arrays, version=self._version)
                # Other containers are pickled only if they hold themselves, which a refill breaks.
                if isinstance(value, list | dict | set | deque) and type(value) is not defaultdict:
                    return value
                return self._refill(value, target)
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
        buffer, target = self._buffer, self._targets.arrays.get(index)
        spec = buffer.specs[index]
        base = spec.view[0] if spec.view else index
        if (holder := self._targets.holders.get(base, base)) == index:
            return target if buffer.equals(index, target) else buffer.copy_to(index, None)
        view = view_of(self._array(holder), spec)
        if view is not None and spec_of(target) is not None and locate(target) == locate(view):
            return target
        # A parameter stays the object that its optimizer has.
        return buffer.copy_to(index, target) if view is None or is_parameter(target) else view

    def _object(self, target: Any, state: Any, others: list[Any], settings: Any) -> Any:
        if (adapter_class := adapter_for(target)) is None:
            raise TypeError(
                "it is the state of an object with load_state_dict(), but this rank has no such "
                "object in its place. What was given to State() cannot go to bind()"
            )
        before, self._may_refill = self._may_refill, False
        state, tensors, *_ = *self._each([state, *others]), None
        self._may_refill = before
        self.pending.append((adapter_class, target, state, tensors or {}, settings))
        return target

    def _refill(self, value: Any, target: Any) -> Any:
        """Returns `target` with the contents of `value`, if it is of a type that allows that."""
        kind = type(value)
        if type(target) is not kind or target is value or not self._may_refill:
            return value
        if kind in (dict, Counter, OrderedDict, defaultdict, set):
            target.clear()
            target.update(value)
        elif kind in (list, bytearray) or (kind is deque and target.maxlen == value.maxlen):
            target.clear()
            target.extend(value)
        elif kind is SimpleNamespace:
            self._refill(vars(value), vars(target))
        elif _is_only_attributes(kind):
            # Shared and not copied, since they may refer to `value`.
            object.__setattr__(target, "__dict__", vars(value))
        else:
            return value
        return target


def _is_only_attributes(kind: type) -> bool:
    """Whether `__dict__` is all that its instances hold."""
    if getattr(kind, "__slots__", None) or not kind.__dictoffset__:
        return False
    return all(getattr(kind, x, None) is getattr(object, x, None) for x in _CUSTOM_PICKLING)


def _refill_tensor(value: Any, target: Any) -> Any:
    import torch

    facts = ("layout", "dtype", "is_nested", "is_meta")
    if target is not None and all(getattr(target, x) == getattr(value, x) for x in facts):
        # Some forms refuse another number of entries.
        with suppress(RuntimeError), torch.no_grad():
            if target.shape == value.shape:
                target.copy_(value)
                return target
    return value


def _identity(value: Any) -> object:
    return id(value) if spec_of(value) is None else locate(value)


@contextmanager
def _naming_in_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"State cannot load {what}: {error}\nEvery rank, and a job that resumes from a "
            "checkpoint, must make its State from the same kinds of object."
        ) from error
