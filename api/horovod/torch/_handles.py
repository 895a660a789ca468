"""Horovod's handles: integers, each of which names some calls and a function of their results."""

from collections.abc import Callable
from itertools import count
from typing import Any

from kungfu import Handle

_numbers = count(1)
_unfinished: dict[int, tuple[list[Handle[Any]], Callable[..., Any]]] = {}


def new_handle(calls: list[Handle[Any]], finish: Callable[..., Any] = lambda result: result) -> int:
    _unfinished[handle := next(_numbers)] = calls, finish
    return handle


def poll(handle: int) -> bool:
    """Whether `synchronize` would return without waiting."""
    if handle not in _unfinished:
        raise ValueError(f"{handle!r} is not a handle, or has been synchronized already")
    return all(call.done() for call in _unfinished[handle][0])


def synchronize(handle: int) -> Any:
    """Waits for the call and returns its output. A second time, returns None."""
    if callable(handle):
        raise TypeError("call what sparse_allreduce_async returned, rather than synchronize it")
    if handle not in _unfinished:
        return None
    calls, finish = _unfinished.pop(handle)
    results, errors = [], []
    # All are waited for, so that none is left holding its name.
    for call in calls:
        try:
            results.append(call.wait())
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return finish(*results)


def part_name(name: str | None, part: object) -> str | None:
    return f"{name}/{part}" if name else None
