"""Finds the protocol by which an object of any other class offers its elements."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kungfu.transport.arrays._cuda import view_cuda_interface
from kungfu.transport.arrays._numpy import view_ndarray
from kungfu.transport.arrays._torch import is_tensor, view_any_tensor
from kungfu.transport.arrays._view import READ, Access, View

_NUMBERS = (int, float, complex, np.generic)
_SEQUENCES = (list, tuple, range)
_MOST_DIMENSIONS = 32
# A range, or a list that repeats one row, is small however many numbers it stands for.
_MOST_NUMBERS = 2**26
_RAGGED = "the rows of this sequence differ in length"
_USE_OBJECTS = "For other Python objects, use broadcast_object or all_gather_object."


def view_other(x: Any, access: Access) -> View:
    if isinstance(x, np.ndarray):
        return view_ndarray(x, x, access)
    if is_tensor(x):
        return view_any_tensor(x, access)
    if isinstance(x, _NUMBERS + _SEQUENCES):
        _refuse_writing(x, access)
        return view_ndarray(np.asarray(x) if isinstance(x, np.generic) else _numbers(x), x, READ)
    if (interface := getattr(x, "__cuda_array_interface__", None)) is not None:
        return view_cuda_interface(x, interface, access)

    # A protocol may be offered yet fail for this dtype, as buffers do for bfloat16.
    refusal: Exception | None = None
    try:
        array = np.asarray(memoryview(x))
    except TypeError:
        pass
    except (BufferError, ValueError, NotImplementedError, RuntimeError) as error:
        refusal = error
    else:
        return view_ndarray(array, x, access)

    converts = hasattr(x, "__array__") or hasattr(x, "__array_interface__")
    if hasattr(x, "__dlpack__") and hasattr(x, "__dlpack_device__"):
        from kungfu.transport.arrays._dlpack import view_dlpack

        try:
            return view_dlpack(x, access)
        except TypeError:
            if not converts:
                raise
    if converts and not isinstance(x, type):
        _refuse_writing(x, access)  # The conversion may well be a copy.
        return view_ndarray(np.asanyarray(x), x, READ)
    if refusal is not None:
        raise TypeError(f"cannot read this {type(x).__name__}: {refusal}") from refusal
    raise TypeError(
        f"expected an array, not {type(x).__name__}. Pass a NumPy array, a torch tensor, numbers, "
        f"or anything with the buffer protocol, DLPack or __cuda_array_interface__. {_USE_OBJECTS}"
    )


def _refuse_writing(x: Any, access: Access) -> None:
    if access is not READ:
        raise TypeError(
            f"cannot write into a {type(x).__name__}. Pass an array, or use the returned value."
        )


def _numbers(x: Any) -> NDArray[Any]:
    kinds = _leaf_classes([x], _first_lengths(x))
    for kind in kinds:
        if not issubclass(kind, _NUMBERS) or issubclass(kind, np.flexible):
            raise TypeError(
                f"a {type(x).__name__} must hold numbers only, not {kind.__name__}. "
                f"Join arrays with np.stack or torch.stack. {_USE_OBJECTS}"
            )
    try:
        array = np.array(x)
    except ValueError as error:
        raise ValueError(_RAGGED) from error
    # NumPy turns integers that fit no one integer type into floats, which rounds them.
    all_integers = kinds and all(issubclass(kind, int | np.integer) for kind in kinds)
    if array.dtype.hasobject or (all_integers and array.dtype.kind == "f"):
        raise ValueError(f"these numbers do not fit one 64-bit type. {_USE_OBJECTS}")
    return array


def _first_lengths(x: Any) -> list[int]:
    """The shape that `x` has, if its rows are alike."""
    lengths: list[int] = []
    while isinstance(x, _SEQUENCES):
        if len(lengths) == _MOST_DIMENSIONS:
            raise ValueError(f"lists may be nested at most {_MOST_DIMENSIONS} deep")
        lengths.append(_length(x))
        if math.prod(lengths) > _MOST_NUMBERS:
            raise ValueError(
                f"a list, tuple or range may hold at most {_MOST_NUMBERS} numbers. Pass an array."
            )
        x = x[0] if x else None
    return lengths


def _length(items: Any) -> int:
    # Cut short first, since a range may be too long for `len`.
    return len(items[: _MOST_NUMBERS + 1] if isinstance(items, range) else items)


def _leaf_classes(items: Any, lengths: list[int]) -> set[type]:
    kinds = set(map(type, items))
    leaves = {kind for kind in kinds if not issubclass(kind, _SEQUENCES)}
    if leaves != kinds:
        for item in items:
            if isinstance(item, _SEQUENCES):
                if lengths[:1] != [_length(item)]:
                    raise ValueError(_RAGGED)
                leaves |= _leaf_classes(item, lengths[1:])
    return leaves
