"""Adasum: the sum of orthogonal vectors, the mean of equal ones, and a blend in between.

    adasum(a, b) = (1 - a·b / 2|a|²) a + (1 - a·b / 2|b|²) b

Neighbouring ranks are combined, then neighbouring pairs, and so on; an odd one out moves up a level
as it is. The result is a weighted sum of the ranks' vectors, and the weights depend only on their
dot products. So each rank finds those for one slice, and an ordinary all-reduce does the rest.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch

from kungfu import Group, Handle
from kungfu.transport.threads import complete_on_thread

# Below this squared norm a vector counts as zero.
_TINY = 1e-150


def adasum(group: Group, label: str, xs: list[Any], *, background: bool, out: Any = None) -> Any:
    """Like `grouped_all_reduce`, or its asynchronous form. Each tensor is combined separately."""
    for x in xs:
        if not x.is_floating_point():
            raise TypeError(f"Adasum is defined for floating-point tensors, not for {x.dtype}")
    # Another thread has another current stream, so the tensors leave the GPU here.
    on_host = [x.detach().cpu() for x in xs]

    def work() -> list[Any]:
        results = _combine(group, label, on_host)
        with torch.no_grad():
            if out is None:
                return [y.to(x) for x, y in zip(xs, results, strict=True)]
            return [into.copy_(y) for into, y in zip(out, results, strict=True)]

    return Handle(_ThreadedCall(work)) if background else work()


def _combine(group: Group, label: str, xs: list[Any]) -> list[Any]:
    size = group.size()
    if size == 1 or not xs:
        return [x.clone() for x in xs]
    dtype = torch.float64 if any(x.dtype == torch.float64 for x in xs) else torch.float32
    widths = [-(-x.numel() // size) for x in xs]
    padded = [torch.nn.functional.pad(x.reshape(-1).to(dtype), (0, -x.numel() % size)) for x in xs]
    rows = torch.cat([x.view(size, width) for x, width in zip(padded, widths, strict=True)], dim=1)
    slices = group.all_to_all(rows, name=f"{label}/slices").split(widths, dim=1)
    products = torch.stack([wide @ wide.T for wide in (part.double() for part in slices)])
    weights = _weights(group.all_reduce(products, name=f"{label}/products"))[:, group.rank()]
    terms = [x.to(dtype) * weight for x, weight in zip(xs, weights.tolist(), strict=True)]
    results: list[Any] = group.grouped_all_reduce(terms, out=terms, name=f"{label}/sum")
    return results


def _weights(products: Any) -> Any:
    """Turns dot products [tensor, rank, rank] into each rank's weight [tensor, rank]."""
    count, size, _ = products.shape
    weights = products.new_ones(count, size)

    def dot(first: slice, second: slice) -> Any:
        block = products[:, first, second]
        return (weights[:, first, None] * block * weights[:, None, second]).sum((1, 2))

    span = 1
    while span < size:
        for start in range(0, size - span, 2 * span):
            halves = slice(start, start + span), slice(start + span, start + 2 * span)
            overlap = dot(*halves)
            for half in halves:
                norm = dot(half, half)
                weights[:, half] *= torch.where(norm < _TINY, 1, 1 - overlap / norm / 2)[:, None]
        span *= 2
    return weights


class _ThreadedCall(Future[Any]):
    """A call with a thread of its own, since ranks may start and wait for calls in any order."""

    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__()
        complete_on_thread(self, work, "kungfu-adasum")

    def wait_at_most(self, seconds: float | None) -> bool:
        return bool(wait([self], seconds and min(seconds, threading.TIMEOUT_MAX)).done)

    def drop(self) -> None:
        """Does nothing, since the thread finishes the call either way."""
