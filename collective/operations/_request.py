"""Operations, and the requests that they make of the engine.

An operation is a generator with no I/O: it yields requests, and returns the user's result.
Everything up to its first request runs in the user's call, so that is where arguments are checked.
An operation that must first learn sizes from other ranks yields more than one request. Each
yield evaluates to the request's place in the order that the ranks agreed on.
"""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from kungfu.collective.layout import RankLayout
from kungfu.collective.operations._signature import Signature
from kungfu.collective.strategies import Collective
from kungfu.transport.arrays import View, new_array, read_array, update_array, write_array

T = TypeVar("T")


class EngineRequest(NamedTuple):
    """One call for the engine to run, with its arrays."""

    signature: Signature
    source: View | None = None
    target: View | None = None
    # An operation's first request carries its options.
    name: str | None = None
    timeout: float | None = None
    is_last: bool = True
    residual: NDArray[Any] | None = None  # from an `ErrorFeedback`


Operation = Generator[EngineRequest, int, T]


def first_axis(call: str, view: View) -> int:
    if not view.shape:
        raise ValueError(f"{call} works along the first axis, and a scalar has none. Reshape it.")
    return view.shape[0]


def target_for(source: View, out: Any, shape: tuple[int, ...]) -> View:
    return new_array(source, shape) if out is None else write_array(out, source.dtype, shape)


def view_early(out: Any) -> View | None:
    """For `target_for` after the first request. A GPU array's stream must be read before it."""
    return None if out is None else write_array(out)


def elementwise_views(x: Any, out: Any) -> tuple[View, View]:
    if out is x and x is not None:
        both = update_array(x)
        return both, both
    source = read_array(x)
    return source, target_for(source, out, source.shape)


def refusal(call: str, rank: int, reason: str) -> EngineRequest:
    """A request that makes the other ranks raise, rather than wait for the one we owe them."""
    return EngineRequest(Signature(call, detail=f"nothing (rank {rank}: {reason})"))


def share_numbers(
    layout: RankLayout,
    call: str,
    numbers: list[int],
    detail: str,
    name: str | None,
    timeout: float | None,
) -> Operation[NDArray[np.int64]]:
    """A first request that gives every rank a table with a row of `numbers` from each."""
    source = read_array(np.array(numbers, np.int64))
    table = np.empty((layout.size, len(numbers)), np.int64)
    signature = Signature(call, Collective.ALL_GATHER, source.dtype, source.shape, detail=detail)
    yield EngineRequest(signature, source, update_array(table), name, timeout, is_last=False)
    return table
