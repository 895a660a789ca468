"""Collectives that autograd can pass through.

The gradient is that of the sum of every rank's loss. A backward pass makes collective calls of its
own, so every rank must run it, through the same calls.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from kungfu import Group
from kungfu._core import resolve_group
from kungfu.torch._calls._tracker import CallTracker, this_thread, tracker_of


class _CollectiveFunction(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, forward: Any, backward: Any, *xs: Any) -> Any:
        results, context.tracker, context.origin = _run_forward(forward, xs)
        context.rule = backward
        return tuple(results)

    @staticmethod
    def backward(context: Any, *grads: Any) -> Any:
        outer, this_thread.purpose = this_thread.purpose, f"the gradient of {context.origin}"
        try:
            results = tuple(context.rule(*grads))
        finally:
            this_thread.purpose = outer
        if context.tracker is not None:
            context.tracker.count_backward()
        return None, None, *results


def _run_forward(forward: Any, xs: tuple[Any, ...]) -> tuple[list[Any], CallTracker | None, str]:
    """Gives the results, the call's tracker, and a name for it that is the same on every rank."""
    this_thread.last_call = None
    results = list(forward(*xs))
    if this_thread.purpose or this_thread.last_call is None:
        return results, None, this_thread.purpose
    tracker, name = this_thread.last_call
    return results, tracker, tracker.count_forward(name) + (f' of "{name}"' if name else "")


def with_gradients(
    forward: Callable[..., Iterable[Any]], backward: Callable[..., Iterable[Any]], *xs: Any
) -> list[Any]:
    """Runs the collective `forward(*xs)`, and tells autograd that `backward` is its gradient."""
    for x in xs:
        check_tensor(x)
    if torch.is_grad_enabled() and any(x.requires_grad for x in xs):
        return list(_CollectiveFunction.apply(forward, backward, *xs))
    # Counted all the same, since another rank's tensor may require a gradient.
    return _run_forward(forward, xs)[0]


def run_with_gradient(
    method: str, x: Any, group: Group | None, backward: Callable[[Any], Any], **options: Any
) -> Any:
    """As `with_gradients`, for one of the group's methods and one tensor."""
    run = partial(tracker_of(group).run, method, **options)
    return with_gradients(lambda x: [run(x)], lambda grad: [backward(grad)], x)[0]


def check_tensor(x: Any) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"expected a torch.Tensor, not a {type(x).__name__}")


def all_reduce(
    x: Any, *, op: str = "sum", name: str | None = None, group: Group | None = None
) -> Any:
    """The sum, avg, min, max or prod of every rank's `x`."""
    backward = partial(reduction_gradient, x=x, op=op, group=group)
    return run_with_gradient("all_reduce", x, group, backward, op=op, name=name)


def reduction_gradient(grad: Any, x: Any, op: str, group: Group | None) -> Any:
    if op in ("sum", "avg"):
        return all_reduce(grad, op=op, group=group)
    total = all_reduce(grad, group=group)
    if op != "prod":
        # Ranks that tie share the gradient, as in torch.amax.
        wins = x == all_reduce(x.detach(), op=op, group=group)
        return total * wins / all_reduce(wins.int(), group=group)
    is_zero = x == 0
    factor = torch.where(is_zero, 1, x)
    others_have_zero = all_reduce(is_zero.int(), group=group) > is_zero.int()
    others = all_reduce(factor, op="prod", group=group) / factor
    return total * torch.where(others_have_zero, 0, others).conj()


def all_gather(
    x: Any, *, concat: bool = False, name: str | None = None, group: Group | None = None
) -> Any:
    """Stacks every rank's `x`. With `concat`, joins them along a first axis that may differ."""

    def backward(grad: Any) -> Any:
        if concat:
            return own_rows(grad, len(x), "sum", group)
        return reduce_scatter(grad, group=group)[0]

    return run_with_gradient("all_gather", x, group, backward, concat=concat, name=name)


def own_rows(grad: Any, count: int, op: str, group: Group | None) -> Any:
    """The gradient of a concatenation, by calls that a joined rank can match."""
    members = resolve_group(group)
    counts = torch.zeros(members.size(), dtype=torch.int64, device="cpu")
    counts[members.rank()] = count
    start = int(all_reduce(counts, group=group)[: members.rank()].sum())
    return all_reduce(grad, op=op, group=group)[start : start + count]


def broadcast(x: Any, *, root: int = 0, name: str | None = None, group: Group | None = None) -> Any:
    """The root's `x`. That of other ranks gives the dtype and shape, and gets a zero gradient."""
    backward = partial(broadcast_gradient, op="sum", root=root, group=group)
    return run_with_gradient("broadcast", x, group, backward, root=root, name=name)


def broadcast_gradient(grad: Any, op: str, root: int, group: Group | None) -> Any:
    total = all_reduce(grad, op=op, group=group)
    # Selected, so that a second derivative passes through the collective on every rank.
    return torch.where(torch.tensor(resolve_group(group).rank() == root), total, 0)


def reduce_scatter(
    x: Any, *, op: str = "sum", name: str | None = None, group: Group | None = None
) -> Any:
    """This rank's part of the reduction, cut along the first axis as by `torch.tensor_split`."""
    if op in ("min", "max", "prod") and getattr(x, "requires_grad", False):
        raise ValueError(f'reduce_scatter has no gradient for op="{op}". Use all_reduce and slice.')

    def backward(grad: Any) -> Any:
        divisor = resolve_group(group).size() if op == "avg" else 1
        return all_gather(grad / divisor, concat=True, group=group)

    return run_with_gradient("reduce_scatter", x, group, backward, op=op, name=name)


def all_to_all(
    x: Any,
    *,
    splits: Iterable[int] | None = None,
    name: str | None = None,
    group: Group | None = None,
) -> Any:
    """Sends rank r the next `splits[r]` rows of `x`, or an equal share. Joins what arrives."""
    sent = None if splits is None else list(splits)

    def backward(grad: Any) -> Any:
        if sent is None:
            return all_to_all(grad, group=group)
        received = all_to_all(torch.tensor(sent, device="cpu"), group=group)
        return all_to_all(grad, splits=received.tolist(), group=group)

    return run_with_gradient("all_to_all", x, group, backward, splits=sent, name=name)
