"""Writes and reads one checkpoint file.

Every version begins and ends alike, so that damage can be told from a newer format:

    magic (8 bytes) | version (u32) | ... | CRC-32 of all that comes before (u32)

In versions 1 and 2 the middle is the commit's number (u64) and two snapshots, of the shared and
of the inherited fields. Each is its header's length (u64), the header, and the arrays.
Integers are little-endian.
"""

import os
import struct
import zlib
from pathlib import Path
from typing import BinaryIO

from kungfu.elastic._snapshots._initial_values import InitialValues
from kungfu.elastic._snapshots._snapshot import SnapshotSet
from kungfu.native import KungFuError
from kungfu.transport.files import atomic_write

_VERSION = 2
_MAGIC = b"\x89KUNGFU\n"
_START = struct.Struct("<8sI")
_NUMBER = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_CHUNK_BYTES = 1 << 20


class DamagedCheckpointError(KungFuError):
    """The file is cut short or altered, so an older one may be used."""


def write_file(path: Path, commit: SnapshotSet) -> None:
    parts: list[bytes | memoryview] = [_START.pack(_MAGIC, _VERSION), _NUMBER.pack(commit.number)]
    for snapshot in commit.stored:
        header = snapshot.header()
        parts += _NUMBER.pack(len(header)), header, snapshot.buffer.data.data
    with atomic_write(path) as file:
        checksum = 0
        for part in parts:
            file.write(part)
            checksum = zlib.crc32(part, checksum)
        file.write(_CHECKSUM.pack(checksum))


def read_file(path: Path) -> SnapshotSet:
    with path.open("rb") as file:
        version = _verify(file, path)
        if not 1 <= version <= _VERSION:
            raise KungFuError(
                f"The checkpoint {path} is in format {version}, but this release of KungFu reads "
                f"formats up to {_VERSION}. Upgrade kungfu-collective."
            )
        file.seek(_START.size)
        commit = SnapshotSet(InitialValues())
        try:
            (commit.number,) = _NUMBER.unpack(file.read(_NUMBER.size))
            for snapshot in commit.stored:
                (length,) = _NUMBER.unpack(file.read(_NUMBER.size))
                if length > _bytes_left(file):
                    raise ValueError("its header is longer than the file")
                snapshot.read_header(file.read(length), _bytes_left(file))
                file.readinto(snapshot.buffer.data.data)
            if _bytes_left(file):
                raise ValueError("it goes on after its arrays")
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise KungFuError(
                f"The checkpoint {path} has the right checksum, but KungFu did not write it: "
                f"{error}. Move it away to resume from the one before."
            ) from error
        return commit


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
