"""Collectives under KungFu's names, for any dtype, on CPU and GPU. An `op` of None is the sum."""

from collections.abc import Iterable
from typing import Any

from kungfu import Handle
from kungfu.torch._broadcasting._state import broadcast_parameters
from kungfu.torch._calls._tracker import tracker_of
from kungfu.torch._collectives import all_gather, all_reduce

__all__ = [
    "all_gather",
    "all_reduce_fn",
    "broadcast_parameters",
    "inplace_all_reduce_async_op",
    "inplace_all_reduce_op",
    "inplace_broadcast_async_op",
    "wait_all_handles",
    "wait_handle",
]


def all_reduce_fn(x: Any, op: str | None = None) -> Any:
    return all_reduce(x, op=op or "sum")


def inplace_all_reduce_op(x: Any, op: str | None = None) -> None:
    tracker_of(None).run("all_reduce", x, op=op or "sum", out=x)


def inplace_all_reduce_async_op(x: Any, name: str, op: str | None = None) -> Handle[Any]:
    return tracker_of(None).start("all_reduce", x, op=op or "sum", out=x, name=name)


def inplace_broadcast_async_op(x: Any, name: str) -> Handle[Any]:
    """Starts overwriting `x` with rank 0's."""
    return tracker_of(None).start("broadcast", x, out=x, name=name)


def wait_handle(handle: Handle[Any]) -> None:
    handle.wait()


def wait_all_handles(handles: Iterable[Handle[Any]]) -> None:
    for handle in handles:
        handle.wait()
