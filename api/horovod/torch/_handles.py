"""Horovod's handles, and the forms of a collective that follow from its grouped, asynchronous one.

A handle is an integer that names some calls and a function of their results.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from itertools import count
from typing import Any

import torch

from kungfu import Handle
from kungfu.torch._collectives import check_tensor

_numbers = count(1)
_unfinished: dict[int, tuple[list[Handle[Any]], Callable[..., Any]]] = {}


def check_dense(x: Any) -> None:
    check_tensor(x)
    if x.layout != torch.strided:
        raise ValueError(
            f"a tensor of layout {x.layout} is not supported. Pass tensor.to_dense(), or use "
            "sparse_allreduce_async."
        )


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


def blocking(start: Callable[..., int]) -> Callable[..., Any]:
    """Makes `x` of `x_async`."""

    @wraps(start)
    def call(*args: Any, **options: Any) -> Any:
        return synchronize(start(*args, **options))

    call.__name__ = call.__qualname__ = start.__name__.replace("_async", "")
    return call


def ungrouped(grouped: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `x`, for one tensor, of `grouped_x`, which gives a list or the handle of one."""

    @wraps(grouped, assigned=["__module__", "__doc__"])
    def call(tensor: Any, *args: Any, **options: Any) -> Any:
        if isinstance(result := grouped([tensor], *args, **options), list):
            return result[0]
        calls, finish = _unfinished.pop(result)
        return new_handle(calls, lambda *results: finish(*results)[0])

    tensor = inspect.Parameter("tensor", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    _, *options = inspect.signature(grouped).parameters.values()
    vars(call)["__signature__"] = inspect.Signature([tensor, *options])
    call.__name__ = call.__qualname__ = grouped.__name__.removeprefix("grouped_")
    return call
