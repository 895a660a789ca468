"""Checksums with which ranks, or a job and its checkpoint, find that their data differs."""

import os
from collections.abc import Mapping
from itertools import islice
from typing import Any
from zlib import crc32

import numpy as np

from kungfu.elastic._data._batches import leaves_of

_COMPARED = 64  # of a data set's samples
_ELEMENTS = 16  # of an item's parts, and of each array's elements


def of_tasks(tasks: list[Any]) -> int:
    """Checksums tasks. Hosts may use other folders, so only the ends of paths count."""
    paths = {os.fsdecode(leaf) for leaf in leaves_of(tasks) if isinstance(leaf, str | os.PathLike)}
    depth = 1
    while len({_tail(path, depth) for path in paths}) < len(paths):
        depth += 1
    return crc32(repr(_portable(tasks, depth, Mapping)).encode())


def of_file_names(tasks: list[Any]) -> int:
    """Checksums tasks as the first release did, passing over folders and mappings."""
    return crc32(repr(_portable(tasks, 1, ())).encode())


def of_samples(data: Any) -> int:
    """Checksums a list, or a subset's indices. Reading other data could be slow or random."""
    names = getattr(data, "indices", data)
    is_index_array = names is not data and hasattr(names, "tolist")
    if not (is_index_array or isinstance(names, list | tuple | range)):
        return 0
    some = names[:: len(names) // _COMPARED + 1]
    some = some.tolist() if hasattr(some, "tolist") else list(some)
    return crc32(repr(_portable(some, 1, ())).encode())


def of_item(item: Any) -> int:
    """Checksums its first numbers and texts, rounded so that hosts' last bits do not count."""
    values = [x for leaf in islice(leaves_of(item), _ELEMENTS) for x in _first_elements(leaf)]
    return crc32(ascii(list(map(_describe, values))).encode())


def _describe(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.3g}"
    if isinstance(value, str):
        value = _tail(value, 1)
    if isinstance(value, str | bytes):
        return len(value), value[-_ELEMENTS:]
    return int(value) if isinstance(value, int) else None


def _first_elements(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.flat[:_ELEMENTS].tolist()
    if str(getattr(leaf, "layout", None)) == "torch.strided" and not leaf.is_nested:
        return leaf.flatten()[:_ELEMENTS].tolist()
    return [leaf]


def _portable(task: Any, depth: int, mappings: Any) -> Any:
    """Reduces a task to what is surely the same on all hosts."""
    if isinstance(task, str | os.PathLike):
        return _tail(os.fsdecode(task), depth)
    if isinstance(task, mappings):
        task = [task[key] for key in sorted(task, key=str)]
    if isinstance(task, tuple | list):
        return [_portable(part, depth, mappings) for part in task]
    return int(task) if isinstance(task, int | np.integer) else None


def _tail(path: str, depth: int) -> str:
    return "/".join(path.split("/")[-depth:])
