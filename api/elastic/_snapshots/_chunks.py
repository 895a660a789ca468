"""The checksums of a snapshot's buffer, one for each *chunk*, by which ranks find what differs."""

from typing import Any

from kungfu.elastic._snapshots._arrays import ArrayBuffer, can_hold
from kungfu.elastic._snapshots._memory import is_contiguous, locate
from kungfu.elastic._snapshots._snapshot import Snapshot
from kungfu.native import ffi, lib

_CHUNK_BYTES = 1 << 20


def span_of(first: int, count: int) -> slice:
    """The bytes of some chunks."""
    return slice(first * _CHUNK_BYTES, (first + count) * _CHUNK_BYTES)


def chunks_of(buffer: ArrayBuffer, index: int) -> slice:
    """The chunks that hold any of one array."""
    start, end = buffer.starts[index : index + 2]
    return slice(start // _CHUNK_BYTES, -(-end // _CHUNK_BYTES) if end > start else 0)


def checksums_of(snapshot: Snapshot) -> list[int]:
    snapshot.checksums = snapshot.checksums or _sum_and_copy(snapshot.buffer, {})
    return snapshot.checksums


def copy_back(snapshot: Snapshot) -> None:
    """Begins a rollback with the arrays in plain memory, so that one pass gives checksums too."""
    specs, addresses, snapshot.unchanged = snapshot.buffer.specs, {}, {}
    for index, x in enumerate(snapshot.source.arrays):
        if specs[index].stored_bytes and can_hold(x, specs[index]) and is_contiguous(x):
            if (location := locate(x)).device == "cpu" and location.is_plain:
                snapshot.unchanged[index], addresses[index] = x, location.address
    snapshot.checksums = _sum_and_copy(snapshot.buffer, addresses)


def _sum_and_copy(buffer: ArrayBuffer, addresses: dict[int, int]) -> list[int]:
    """Also copies each array that has an address to there."""
    data, checksums = ffi.from_buffer(buffer.data), [0] * -(-buffer.data.size // _CHUNK_BYTES)
    done = 0

    def advance(end: int, target: Any) -> None:
        nonlocal done
        start = done
        while done < end:
            chunk, size = done // _CHUNK_BYTES, min(end - done, _CHUNK_BYTES - done % _CHUNK_BYTES)
            to = target and target + (done - start)
            checksums[chunk] = lib.kf_crc32c_onward(checksums[chunk], to, data + done, size)
            done += size

    for index, address in addresses.items():
        advance(buffer.starts[index], ffi.NULL)
        advance(done + buffer.specs[index].nbytes, ffi.cast("char *", address))
    advance(buffer.data.size, ffi.NULL)
    return checksums
