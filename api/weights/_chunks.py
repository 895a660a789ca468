"""A version's bytes, which travel a *chunk* at a time: whole, or as changes from a base version.

Changes are the positions and new values of 16-bit words, never differences, so they are exact.
They are found when a chunk is asked for. So `publish` stays one copy, and any relay can find them
for any base that it holds.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kungfu.native import ffi, lib

_SMALLEST_CHUNK, _LARGEST_CHUNK = 32 << 10, 1 << 20
# Within a block, a position fits 16 bits.
_BLOCK_STARTS = np.arange(0, _LARGEST_CHUNK // 2, 1 << 16)


def chunk_bytes(size: int) -> int:
    """A relay passes on only whole chunks, so each hop adds the time of one."""
    return min(max(1 << (size >> 8).bit_length(), _SMALLEST_CHUNK), _LARGEST_CHUNK)


def is_older(first: bytes, second: bytes) -> bool:
    """Of two ids. Whatever else is held, it is older than the present publisher's versions."""
    return first[:8] != second[:8] or first < second


class Manifest(NamedTuple):
    id: bytes  # 8 bytes that name the publisher, and 8 that count its versions
    version: int
    size: int
    layout: bytes
    checksums: list[int]


@dataclass(eq=False)
class Snapshot:
    manifest: Manifest
    data: NDArray[np.uint8]

    def chunk(self, index: int) -> NDArray[np.uint8]:
        size = chunk_bytes(self.manifest.size)
        return self.data[index * size : (index + 1) * size]

    def encode(self, index: int, base: "Snapshot | None") -> Any:
        """The chunk itself, or a list of changes if that is smaller.

        The list has how many words differ in each block, their positions there, and their values.
        """
        chunk = self.chunk(index)
        if base is None or base.manifest.size != self.manifest.size:
            return chunk
        words = chunk.view(np.uint16)
        differs = words != base.chunk(index).view(np.uint16)
        if np.count_nonzero(differs) >= 0.45 * len(words):
            return chunk
        positions = np.flatnonzero(differs)
        counts = np.diff(np.searchsorted(positions, _BLOCK_STARTS), append=len(positions))
        parts = counts.astype("<u4"), positions.astype("<u2"), words[positions]
        return [part.tobytes() for part in parts]


def decode(encoded: Any, index: int, manifest: Manifest, base: Snapshot | None) -> Any:
    """The chunk's bytes, or None if they fail its checksum."""
    chunk = encoded
    if isinstance(encoded, list) and base is not None:
        counts, offsets = np.frombuffer(encoded[0], "<u4"), np.frombuffer(encoded[1], "<u2")
        chunk = base.chunk(index).copy()
        positions = np.repeat(_BLOCK_STARTS, counts) + offsets
        chunk.view(np.uint16)[positions] = np.frombuffer(encoded[2], np.uint16)
    checksum = lib.kf_crc32c(ffi.from_buffer(chunk), len(chunk), False)
    return chunk if checksum == manifest.checksums[index] else None
