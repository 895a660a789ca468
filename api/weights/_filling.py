"""Copies a version into a state dict, once it is sure that all of it fits."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from kungfu.native import TYPE_CODES
from kungfu.transport.arrays import DataType, View, new_host_array, update_array
from kungfu.weights._chunks import Snapshot
from kungfu.weights._layout import Entry, view_all

_OR_EMPTY = "pass an empty dict to get the arrays as they were published"


def prepare_fill(state_dict: Mapping[str, Any], snapshot: Snapshot) -> Callable[[], None]:
    """Raises, or returns the function that writes. An empty dict gets new arrays."""
    data, layout = snapshot.data, snapshot.manifest.layout
    entries = [Entry(*fields) for fields in msgpack.unpackb(layout, use_list=False)]
    is_new = isinstance(state_dict, MutableMapping) and not state_dict
    if is_new:
        tied = {each[1:]: each for each in entries}
        made = {
            key: new_host_array(_dtype_of(each), each.shape, prefer_tensor=each.is_tensor)
            for key, each in tied.items()
        }
        views = {each.name: made[each[1:]] for each in entries}
    else:
        views = view_all(state_dict, _view_target)
        if faults := list(_misfits(views, entries)) or list(_conflicts(views, entries, data)):
            more = f"; and {len(faults) - 3} more" * (len(faults) > 3)
            raise ValueError(
                f"the state dict does not fit the published one: {'; '.join(faults[:3])}{more}. "
                f"Build the same model, or {_OR_EMPTY}."
            )

    def fill() -> None:
        for entry in entries:
            view = views[entry.name]
            view.copy_from(data[entry.start : entry.start + view.nbytes])
            result = view.result()
            if is_new:
                state_dict[entry.name] = result  # type: ignore[index]

    return fill


def _view_target(array: Any) -> View:
    try:
        return update_array(array)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error} Or {_OR_EMPTY}.") from None


def _dtype_of(entry: Entry) -> DataType:
    return DataType(entry.dtype, entry.itemsize, TYPE_CODES.get(entry.dtype))


def _misfits(views: dict[str, View], entries: list[Entry]) -> Iterator[str]:
    published = {entry.name for entry in entries}
    yield from (f"{name!r} was not published" for name in views if name not in published)
    for entry in entries:
        if (view := views.get(entry.name)) is None:
            yield f"{entry.name!r} is missing"
        elif (view.dtype, view.shape) != (_dtype_of(entry), entry.shape):
            theirs = _dtype_of(entry).describe(entry.shape)
            yield f"{entry.name!r} is {view}, but was published as {theirs}"


def _conflicts(views: dict[str, View], entries: list[Entry], data: NDArray[Any]) -> Iterator[str]:
    """Finds arrays that share memory but must get other values, by a trial in scratch memory."""
    for group, low, high in _overlapping(views, entries):
        scratch, trials = np.empty(high - low, np.uint8), {}
        for entry in group:
            view, element = views[entry.name], np.dtype((np.void, entry.itemsize))
            address, strides = view.placement()
            trials[entry] = np.ndarray(entry.shape, element, scratch, address - low, strides)
            trials[entry][...] = np.ndarray(entry.shape, element, data, entry.start)
        for entry, trial in trials.items():
            if trial.tobytes() != data[entry.start :][: trial.nbytes].tobytes():
                other = next(x for x in group[::-1] if np.shares_memory(trials[x], trial))
                yield f"{other.name!r} shares memory with {entry.name!r}, but differs"


def _overlapping(
    views: dict[str, View], entries: list[Entry]
) -> Iterator[tuple[list[Entry], int, int]]:
    """Groups of entries whose ranges of addresses overlap, each with its range."""
    ranges = {}
    for entry in entries:
        if (view := views[entry.name]).nbytes:
            address, strides = view.placement()
            spans = [(n - 1) * step for n, step in zip(view.shape, strides or (), strict=False)]
            low = address + sum(span for span in spans if span < 0)
            size = sum(map(abs, spans)) + entry.itemsize if strides else view.nbytes
            # Weights that are tied on both sides count once.
            ranges[address, strides, entry[1:]] = low, low + size, entry
    groups: list[tuple[list[Entry], int, int]] = []
    for low, high, entry in sorted(ranges.values()):
        if groups and low < groups[-1][2]:
            members, first, last = groups.pop()
            groups.append(([*members, entry], first, max(last, high)))
        else:
            groups.append(([entry], low, high))
    return (group for group in groups if len(group[0]) > 1)
