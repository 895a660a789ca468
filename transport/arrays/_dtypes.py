"""One name for each element type, whichever framework it comes from.

A name is NumPy's where that identifies the type: "float32", "bfloat16", "datetime64[s]". Strings
are "U3" or "S3", and structures are spelled in JSON. Names ignore byte order, and are enough to
rebuild the type in another process.
"""

import json
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kungfu.native import TYPE_CODES


class DataType(NamedTuple):
    name: str
    itemsize: int
    code: int | None  # for the reduction kernels; None if the type can only be moved

    def describe(self, shape: Iterable[int]) -> str:
        """Spells an array as errors show it: "float32[2, 3]"."""
        return f"{self.name}{list(shape)}"


# The hot paths look here first. Only types in native byte order are entered.
NUMPY_TYPES: dict[np.dtype[Any], DataType] = {}
TORCH_TYPES: dict[Any, DataType] = {}


def resolve_dtype(dtype: Any) -> DataType:
    """Takes a NumPy dtype or anything that makes one, a torch dtype, or a name."""
    if isinstance(dtype, DataType):
        return dtype
    if is_torch_dtype(dtype):
        return from_torch(dtype)
    return from_numpy(to_numpy(dtype))


def is_torch_dtype(dtype: Any) -> bool:
    return isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ()))


def from_numpy(dtype: np.dtype[Any]) -> DataType:
    if (known := NUMPY_TYPES.get(dtype)) is not None:
        return known
    if dtype.hasobject:
        raise TypeError(
            f"an array of dtype {dtype} holds references, which mean nothing in another process. "
            "Convert it with astype(), or use broadcast_object or all_gather_object."
        )
    spelling = _spell(dtype)
    name = spelling if isinstance(spelling, str) else json.dumps(spelling, ensure_ascii=False)
    result = DataType(name, dtype.itemsize, TYPE_CODES.get(name))
    # There is no end to string lengths and structures, so those are not remembered.
    if dtype.isnative and not issubclass(dtype.type, np.flexible):
        NUMPY_TYPES[dtype] = result
    return result


def from_torch(dtype: Any) -> DataType:
    if (known := TORCH_TYPES.get(dtype)) is not None:
        return known
    name = str(dtype).removeprefix("torch.")
    if name.startswith(("qint", "quint")):
        raise TypeError(
            f"a quantized tensor ({dtype}) means nothing without its scale. "
            "Pass x.dequantize() or x.int_repr()."
        )
    TORCH_TYPES[dtype] = result = DataType(name, dtype.itemsize, TYPE_CODES.get(name))
    return result


def to_numpy(dtype: Any) -> np.dtype[Any]:
    if isinstance(dtype, DataType):
        dtype = dtype.name
    if dtype is None:  # NumPy would take it for float64.
        raise TypeError("dtype must be a NumPy dtype, a torch dtype or a name, not None")
    result: np.dtype[Any] = _parse(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    if result.subdtype is not None or (result.kind in "SU" and not result.itemsize):
        raise TypeError(f"{dtype!r} is not the type of one element of a fixed size")
    return result


def to_torch(dtype: DataType) -> Any:
    """The torch dtype of that name. None if there is none, or torch has not been imported."""
    # Not getattr: torch imports submodules on demand, and the name may have come from a peer.
    found = getattr(sys.modules.get("torch"), "__dict__", {}).get(dtype.name)
    return found if is_torch_dtype(found) and from_torch(found) == dtype else None


def _spell(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype is not None:
        return [_spell(dtype.base), dtype.shape]
    if dtype.names is None or dtype.fields is None:
        return dtype.str[1:] if issubclass(dtype.type, np.flexible) else dtype.name
    fields = {name: _spell(dtype[name]) for name in dtype.names}
    offsets = [dtype.fields[name][1] for name in dtype.names]
    packed = np.cumsum([0, *(dtype[name].itemsize for name in dtype.names)]).tolist()
    return fields if [*offsets, dtype.itemsize] == packed else [fields, offsets, dtype.itemsize]


@lru_cache(maxsize=256)
def _parse(name: str) -> np.dtype[Any]:
    try:
        return _build(json.loads(name) if name.startswith(("{", "[")) else name)
    except (TypeError, ValueError, SyntaxError, OverflowError, RecursionError) as error:
        raise TypeError(f"NumPy has no dtype {name!r}") from error


def _build(spelling: Any) -> np.dtype[Any]:
    layout: Any
    match spelling:
        case str():
            try:
                return np.dtype(spelling)
            except TypeError:
                import ml_dtypes  # noqa: F401  Teaches NumPy the names of bfloat16 and its kin.
            layout = spelling
        case dict():
            layout = {"names": list(spelling), "formats": list(map(_build, spelling.values()))}
        case [dict() as fields, offsets, itemsize]:
            layout = {"names": list(fields), "formats": list(map(_build, fields.values()))}
            layout |= {"offsets": offsets, "itemsize": itemsize}
        case [base, shape]:
            layout = (_build(base), tuple(shape))
        case _:
            raise TypeError(f"{spelling!r} does not spell a dtype")
    result: np.dtype[Any] = np.dtype(layout)
    return result
