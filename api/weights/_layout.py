"""Where each entry of a state dict lies in a version's bytes, and the copies to and from there."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import msgpack
import numpy as np
from numpy.typing import NDArray

from kungfu.native import TYPE_CODES, ffi, lib
from kungfu.transport.arrays import DataType, View, new_host_array, read_array, update_array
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
    for name, view in _views(state_dict, read_array).items():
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


def fill(state_dict: Mapping[str, Any], layout: bytes, data: NDArray[np.uint8]) -> None:
    """Writes nothing unless every entry fits. An empty dict gets new arrays."""
    entries = [Entry(*fields) for fields in msgpack.unpackb(layout, use_list=False)]
    is_new = isinstance(state_dict, MutableMapping) and not state_dict
    if is_new:
        views = {
            each.name: new_host_array(_dtype_of(each), each.shape, prefer_tensor=each.is_tensor)
            for each in entries
        }
    else:
        views = _views(state_dict, update_array)
        _check_fit(views, entries, data)
    for entry in entries:
        view = views[entry.name]
        view.copy_from(data[entry.start : entry.start + view.nbytes])
        result = view.result()
        if is_new:
            state_dict[entry.name] = result  # type: ignore[index]


def check_mapping(state_dict: object) -> None:
    if not isinstance(state_dict, Mapping):
        given = type(state_dict).__name__
        raise TypeError(f"expected a dict of arrays, such as model.state_dict(), not {given}")


def _views(state_dict: Mapping[str, Any], make_view: Callable[[Any], View]) -> dict[str, View]:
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


def _dtype_of(entry: Entry) -> DataType:
    return DataType(entry.dtype, entry.itemsize, TYPE_CODES.get(entry.dtype))


def _check_fit(views: dict[str, View], entries: list[Entry], data: NDArray[np.uint8]) -> None:
    published = {entry.name for entry in entries}
    faults = [f"{name!r} was not published" for name in views if name not in published]
    first_at: dict[tuple[int, int], Entry] = {}
    for entry in entries:
        if (view := views.get(entry.name)) is None:
            faults.append(f"{entry.name!r} is missing")
        elif (view.dtype, view.shape) != (_dtype_of(entry), entry.shape):
            theirs = _dtype_of(entry).describe(entry.shape)
            faults.append(f"{entry.name!r} is {view}, but was published as {theirs}")
        elif (tied := first_at.setdefault((view.address, view.nbytes), entry)).start != entry.start:
            first, second = (data[each.start :][: view.nbytes] for each in (tied, entry))
            if not np.array_equal(first, second):
                faults.append(f"{entry.name!r} shares memory with {tied.name!r}, but differs")
    if faults:
        more = f"; and {len(faults) - 3} more" * (len(faults) > 3)
        raise ValueError(
            f"the state dict does not fit the published one: {'; '.join(faults[:3])}{more}. "
            "Build the same model, or pass an empty dict to get the arrays as they were published."
        )
