"""Where each entry of a state dict lies in a version's bytes, and the copy to there."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgpack
import numpy as np
from numpy.typing import NDArray

from kungfu.native import ffi, lib
from kungfu.transport.arrays import View, read_array
from kungfu.weights._chunks import chunk_bytes

_ALIGNMENT = 8
_PADDING = np.zeros(_ALIGNMENT, np.uint8)


class Entry(NamedTuple):
    name: str
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    is_tensor: bool
    start: int


def lay_out(state_dict: Mapping[str, Any]) -> tuple[bytes, list[View]]:
    """Returns the packed entries, and the arrays to copy. Tied weights are stored once."""
    entries, stored, end = [], {}, 0
    for name, view in view_all(state_dict, read_array).items():
        if (place := (view.address, view.nbytes)) not in stored:
            stored[place] = end, view
            end += padded_size(view)
        start = stored[place][0]
        entries.append(Entry(name, *view.dtype[:2], view.shape, view.is_tensor, start))
    return msgpack.packb(entries), [view for _, view in stored.values()]


def padded_size(view: View) -> int:
    return view.nbytes + -view.nbytes % _ALIGNMENT


def copy_and_sum(views: list[View], data: NDArray[np.uint8]) -> list[int]:
    """Fills `data`, and takes the checksum of each chunk in the same pass."""
    chunk, start_of_data = chunk_bytes(len(data)), ffi.from_buffer(data)
    checksums, done = [0] * -(-len(data) // chunk), 0
    for view in views:
        for piece in (view.host_bytes(), _PADDING[: -view.nbytes % _ALIGNMENT]):
            source, start, end = ffi.from_buffer(piece), done, done + len(piece)
            while done < end:
                index, size = done // chunk, min(end - done, chunk - done % chunk)
                ends = start_of_data + done, source + (done - start)
                checksums[index] = lib.kf_crc32c_onward(checksums[index], *ends, size)
                done += size
    return checksums


def check_mapping(state_dict: object) -> None:
    if not isinstance(state_dict, Mapping):
        given = type(state_dict).__name__
        raise TypeError(f"expected a dict of arrays, such as model.state_dict(), not {given}")


def view_all(state_dict: Mapping[str, Any], make_view: Callable[[Any], View]) -> dict[str, View]:
    check_mapping(state_dict)
    views = {}
    for name, value in state_dict.items():
        if not isinstance(name, str):
            raise TypeError(f"the keys of a state dict must be strings, not {name!r}")
        if not hasattr(value, "shape") or isinstance(value, np.generic):
            raise TypeError(
                f"{name!r} is a {type(value).__name__}, but weights are arrays or tensors. "
                "Leave it out, or make it an array."
            )
        try:
            views[name] = make_view(value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name!r}: {error}") from None
    return views
