"""Writes and reads one checkpoint file.

Every version begins and ends alike, so that damage can be told from a newer format:

    magic (8 bytes) | version (u32) | ... | zlib's CRC-32 of all that comes before (u32)

In versions 1 to 3 the middle is the commit's number (u64) and *sections*. Each is its header's
length (u64), the header, and the arrays (`_snapshots/_arrays.py`). Integers are little-endian.

A checkpoint, `commit-N.kungfu`, has two sections: the snapshots of the shared and of the inherited
fields. `_snapshots/_snapshot.py` describes their headers.

Rank R's shard, `commit-N.LABEL.R.shard`, has one. Its header is a msgpack map of `arrays`, as in a
snapshot, and `places`: for each array, its tensor's key and the offsets at which it begins there.
`_shards/_bound.py` and `_shards/_binding.py` describe the fields that refer to shards.

    version 3   all of the above
    version 2   lacks bound objects and shards
    version 1   also lacks a header's `changes`, views, an object's other tensors, and the outlines
                "tensor" and "torch"

Every release must open all earlier versions, also where a pickle holds objects of KungFu's own.
The format is not that of `torch.distributed.checkpoint`, whose files are pickles with no checksum.
"""

import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, BytesIO
from operator import index
from pathlib import Path
from typing import BinaryIO

import msgpack
import numpy as np
from numpy.typing import NDArray

from kungfu.elastic._shards._store import Shard
from kungfu.elastic._snapshots._arrays import ALIGNMENT_BYTES, ArrayBuffer, read_specs
from kungfu.elastic._snapshots._initial_values import InitialValues
from kungfu.elastic._snapshots._snapshot import FORMAT, SnapshotSet
from kungfu.native import KungFuError
from kungfu.transport.files import atomic_write

Section = tuple[bytes, NDArray[np.uint8]]

_MAGIC = b"\x89KUNGFU\n"
_START = struct.Struct("<8sI")
_NUMBER = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_CHUNK_BYTES = 1 << 20


class DamagedCheckpointError(KungFuError):
    """The file is cut short or altered, so an older one may be used."""


def sections_of(commit: SnapshotSet) -> list[Section]:
    return [(snapshot.header(), snapshot.buffer.data) for snapshot in commit.stored]


def section_of(shard: Shard) -> Section:
    header = msgpack.packb({"places": shard.places, "arrays": shard.buffer.specs})
    # Padded with nils, so that the arrays are aligned when the file is mapped.
    padding = -(_START.size + 2 * _NUMBER.size + len(header)) % ALIGNMENT_BYTES
    return header + msgpack.packb(None) * padding, shard.buffer.data


def write_file(path: Path, number: int, sections: list[Section]) -> None:
    parts: list[bytes | memoryview] = [_START.pack(_MAGIC, FORMAT), _NUMBER.pack(number)]
    for header, data in sections:
        parts += _NUMBER.pack(len(header)), header, data.data
    with atomic_write(path) as file:
        checksum = 0
        for part in parts:
            file.write(part)
            checksum = zlib.crc32(part, checksum)
        file.write(_CHECKSUM.pack(checksum))


def read_file(path: Path) -> SnapshotSet:
    with _reading(path) as (file, version, number):
        commit = SnapshotSet(InitialValues())
        commit.number = number
        for snapshot in commit.stored:
            snapshot.read_header(_read_header(file), _bytes_left(file))
            snapshot.version = version
            file.readinto(snapshot.buffer.data.data)
    return commit


def read_shard(path: Path) -> Shard:
    """Maps the file, so that a process can hold more shards than its memory would."""
    with _reading(path) as (file, _, _):
        header, buffer = next(msgpack.Unpacker(BytesIO(_read_header(file)))), ArrayBuffer()
        places = [(str(key), tuple(map(index, offsets))) for key, offsets in header["places"]]
        specs, start = read_specs(header["arrays"]), file.tell()
        size = sum(spec.stored_bytes for spec in specs)
        if size > _bytes_left(file) or len(places) != len(specs):
            raise ValueError("its arrays are not those that it lists")
        buffer.lay_out(specs, np.asarray(np.memmap(file, mode="c"))[start:])
        file.seek(start + size)
    return Shard(places, buffer)


@contextmanager
def _reading(path: Path) -> Iterator[tuple[BufferedReader, int, int]]:
    """Yields the checked file, its version and its commit. The block reads all of its sections."""
    with path.open("rb") as file:
        version = _verify(file, path)
        if not 1 <= version <= FORMAT:
            raise KungFuError(
                f"The checkpoint {path} is in format {version}, but this release of KungFu reads "
                f"formats up to {FORMAT}. Upgrade kungfu-collective."
            )
        file.seek(_START.size)
        try:
            yield file, version, _NUMBER.unpack(file.read(_NUMBER.size))[0]
            if _bytes_left(file):
                raise ValueError("it goes on after its arrays")
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise KungFuError(
                f"The checkpoint {path} has the right checksum, but KungFu did not write it: "
                f"{error}. Move it away to resume from the one before."
            ) from error


def _read_header(file: BinaryIO) -> bytes:
    (length,) = _NUMBER.unpack(file.read(_NUMBER.size))
    if length > _bytes_left(file):
        raise ValueError("its header is longer than the file")
    return file.read(length)


def _bytes_left(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size - file.tell() - _CHECKSUM.size


def _verify(file: BinaryIO, path: Path) -> int:
    """Checks the magic and checksum before any length is believed, and returns the version."""
    start = file.read(_START.size)
    left = _bytes_left(file)
    if left < 0 or not start.startswith(_MAGIC):
        raise DamagedCheckpointError(f"{path} does not begin as a KungFu checkpoint does")
    checksum = zlib.crc32(start)
    while chunk := file.read(min(left, _CHUNK_BYTES)):
        checksum, left = zlib.crc32(chunk, checksum), left - len(chunk)
    if file.read() != _CHECKSUM.pack(checksum):
        raise DamagedCheckpointError(f"{path} is cut short or altered: its checksum is wrong")
    return int(_START.unpack(start)[1])
