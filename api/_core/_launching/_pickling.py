"""Carries a call to a new interpreter, and its result or error back.

Classes and functions that no module offers, such as a notebook's, travel by value. These
"definitions" come back as their places in a list that both sides hold. By value, cloudpickle would
overwrite the methods of the caller's classes with copies that no longer see its globals.
"""

import io
import marshal
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any, BinaryIO

import cloudpickle


def dump_call(call: object, file: BinaryIO) -> list[Any]:
    """Returns the definitions."""
    pickler = _Pickler(file, ())
    # The list is pickled last, when it is complete and its items are all in the memo.
    pickler.dump((call, pickler.by_value))
    return pickler.by_value


def load_call(file: BinaryIO) -> tuple[Any, list[Any]]:
    """Returns the call and the definitions."""
    call, definitions = pickle.load(file)
    for each in definitions:
        # Plain pickle looks for them there, as in `all_gather_object` and `torch.save`.
        if each.__module__ == "__main__" and each.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], each.__qualname__, each)
    return call, definitions


def dump(value: object, file: BinaryIO, definitions: Sequence[Any]) -> None:
    _Pickler(file, definitions).dump(value)


def load(file: BinaryIO, definitions: Sequence[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return definitions.__getitem__ if found is _Definition else found

    return Unpickler(file).load()


def portable_error(error: BaseException, definitions: Sequence[Any]) -> object:
    """What loads as the nearest copy of the error that pickle can make, or None."""

    def copy_of(value: object) -> Any:
        dump(value, file := io.BytesIO(), definitions)
        file.seek(0)
        return load(file, definitions)

    attributes = {}
    for name, value in vars(error).items():
        with suppress(Exception):
            attributes[name] = copy_of(value)
    # Pickle calls the class with the error's `args`, which many constructors do not take.
    for candidate in (error, _ErrorParts(type(error), error.args, attributes)):
        with suppress(Exception):
            if type(copy := copy_of(candidate)) is type(error) and str(copy) == str(error):
                return candidate
    with suppress(Exception):
        str(copy_of(candidate := _ErrorParts(type(error), (str(error),), attributes)))
        return candidate
    return None


class _Definition:
    """In a pickle, a call of it stands for the definition at that place."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: BinaryIO, definitions: Sequence[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._places = {id(each): place for place, each in enumerate(definitions)}
        self.by_value: list[Any] = []

    def reducer_override(self, x: Any) -> Any:
        if id(x) in self._places:
            return _Definition, (self._places[id(x)],)
        if isinstance(x, CodeType):  # Some releases of cloudpickle drop its file's name.
            return marshal.loads, (marshal.dumps(x),)
        reduced = super().reducer_override(x)
        if reduced is not NotImplemented and isinstance(x, type | FunctionType):
            self.by_value.append(x)
        return reduced


class _ErrorParts:
    """Loads as an error whose constructor has not run."""

    def __init__(self, kind: type, args: tuple[Any, ...], attributes: dict[str, Any]) -> None:
        self._parts = kind, args, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _build_error, self._parts


def _build_error(kind: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    error = kind.__new__(kind, *args)
    object.__setattr__(error, "args", args)
    vars(error).update(attributes)
    return error
