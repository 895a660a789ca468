"""The checksums of a snapshot's buffer, one for each *chunk*, by which ranks find what differs."""

from typing import Any

from kungfu.elastic._snapshots._arrays import ArrayBuffer, ArraySpec, can_hold
from kungfu.elastic._snapshots._memory import is_contiguous, locate
from kungfu.native import ffi, lib

_CHUNK_BYTES = 1 << 20


def span_of(first: int, count: int) -> slice:
    """The bytes of some chunks."""
    return slice(first * _CHUNK_BYTES, (first + count) * _CHUNK_BYTES)


def chunks_of(buffer: ArrayBuffer, index: int) -> slice:
    """The chunks that hold any of one array."""
    start, end = buffer.starts[index : index + 2]
    return slice(start // _CHUNK_BYTES, -(-end // _CHUNK_BYTES) if end > start else 0)


def copy_and_sum(
    buffer: ArrayBuffer, arrays: list[Any], *, to_buffer: bool = False
) -> tuple[dict[int, Any], list[int]]:
    """Copies the arrays that are in plain memory, in the same pass as it takes the checksums.

    Returns those arrays by index, and the checksums. Towards the buffer, it copies the others too.
    """
    data, checksums = ffi.from_buffer(buffer.data), [0] * -(-buffer.data.size // _CHUNK_BYTES)
    plain = {index: x for index, x in enumerate(arrays) if _is_plain(x, buffer.specs[index])}
    if to_buffer:
        buffer.copy_from(arrays, but=plain)
    done = 0

    def advance(end: int, array: Any = None) -> None:
        nonlocal done
        start = done
        while done < end:
            chunk, size = done // _CHUNK_BYTES, min(end - done, _CHUNK_BYTES - done % _CHUNK_BYTES)
            ends = ffi.NULL if array is None else array + (done - start), data + done
            target, source = reversed(ends) if to_buffer and array is not None else ends
            checksums[chunk] = lib.kf_crc32c_onward(checksums[chunk], target, source, size)
            done += size

    for index, x in plain.items():
        advance(buffer.starts[index])
        advance(done + buffer.specs[index].nbytes, ffi.cast("char *", locate(x).address))
    advance(buffer.data.size)
    return plain, checksums


def _is_plain(x: Any, spec: ArraySpec) -> bool:
    if not (spec.stored_bytes and can_hold(x, spec) and is_contiguous(x)):
        return False
    return (location := locate(x)).device == "cpu" and location.is_plain
