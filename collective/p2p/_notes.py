"""The note that travels with each of a group's messages: what its array is, and who sent it.

    sort (u8) | axes (u8) | each axis's length (u64) | element size (u32) | dtype's name | 0 (u8)
    is a tensor (u8) | sender's rank (u32) | any text

Integers are little-endian. A receive with an `out` expects exactly the first line, and any other
only the sort. `native/src/python/route.c` writes the same. A router's own messages have no note.
"""

import math
import struct
from functools import lru_cache
from typing import Any, NamedTuple

from kungfu.native import TYPE_CODES, KungFuError, lib
from kungfu.transport.arrays import DataType

_END = struct.Struct("<?I")
# An array; the bytes of an object; and an empty reply, whose text says what the owner lacks.
ARRAY, OBJECT, MISS = range(3)
# For C: the part of a note that spells each NumPy dtype that has been sent or received.
DTYPE_NOTES: dict[Any, bytes] = {}


class Note(NamedTuple):
    sort: int
    dtype: DataType
    shape: tuple[int, ...]
    is_tensor: bool
    rank: int
    text: str

    def __str__(self) -> str:
        return "an object" if self.sort == OBJECT else self.dtype.describe(self.shape)


def spell_dtype(dtype: DataType) -> bytes:
    return dtype.itemsize.to_bytes(4, "little") + dtype.name.encode() + b"\0"


@lru_cache(maxsize=1024)
def spell_array(dtype: DataType, shape: tuple[int, ...], sort: int = ARRAY) -> bytes:
    spelled = struct.pack(f"<BB{len(shape)}Q", sort, len(shape), *shape) + spell_dtype(dtype)
    if len(spelled) + _END.size > lib.KF_LONGEST_NOTE:
        raise ValueError(
            f"a message's dtype may take {lib.KF_LONGEST_NOTE} bytes to spell, but this structure "
            f"takes {len(spelled)}. Send it as x.view('u1')."
        )
    return spelled


def spell_end(is_tensor: bool, rank: int) -> bytes:
    return _END.pack(is_tensor, rank)


@lru_cache(maxsize=1024)
def parse_note(note: bytes, nbytes: int, ranks: int) -> Note:
    """Reads the note of a message of `nbytes` in a group of `ranks`, or raises if it is garbled."""
    try:
        *shape, itemsize = struct.unpack_from(layout := f"<xx{note[1]}QI", note)
        name, _, end = note[struct.calcsize(layout) :].partition(b"\0")
        is_tensor, rank = _END.unpack_from(end)
        if math.prod(shape) * itemsize != nbytes or rank >= ranks:
            raise ValueError("its note does not fit it")
        dtype = DataType(name.decode(), itemsize, TYPE_CODES.get(name.decode()))
        return Note(note[0], dtype, tuple(shape), is_tensor, rank, end[_END.size :].decode())
    except (IndexError, ValueError, struct.error) as error:
        raise KungFuError("a rank sent a message that is not an array") from error
