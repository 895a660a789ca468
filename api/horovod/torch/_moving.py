"""Horovod's allgather, broadcast, alltoall and barrier.

As in Horovod, the gradients of allgather and broadcast are averaged over the ranks, not summed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from kungfu.horovod._process_sets import ProcessSet, global_process_set, group_of, rank_within
from kungfu.horovod.torch._handles import (
    blocking,
    check_dense,
    new_handle,
    part_name,
    synchronize,
    ungrouped,
)
from kungfu.torch import _collectives
from kungfu.torch._calls._tracker import tracker_of

__all__ = [
    "allgather",
    "allgather_async",
    "allgather_object",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "grouped_allgather",
    "grouped_allgather_async",
]


def grouped_allgather_async(
    tensors: Sequence[Any], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    tracker, calls = tracker_of(group_of(process_set)), []
    for index, x in enumerate(tensors):
        check_dense(x)
        rows = x if x.dim() else x[None]
        calls.append(tracker.start("all_gather", rows, concat=True, name=part_name(name, index)))
    return new_handle(calls, lambda *results: list(results))


def grouped_allgather(
    tensors: Sequence[Any], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Joins the ranks' tensors along the first axis, in which they may differ. Differentiable."""

    def backward(*grads: Any) -> list[Any]:
        group = group_of(process_set)
        return [
            _collectives.own_rows(grad, len(x) if x.dim() else 1, "avg", group).reshape(x.shape)
            for grad, x in zip(grads, tensors, strict=True)
        ]

    return _collectives.with_gradients(
        lambda *xs: synchronize(grouped_allgather_async(xs, name, process_set)), backward, *tensors
    )


allgather = ungrouped(grouped_allgather)
allgather_async = ungrouped(grouped_allgather_async)


def allgather_object(obj: Any, name: str | None = None) -> Any:
    return tracker_of(None).run("all_gather_object", obj, name=name or None)


def _broadcast_starter(*, in_place: bool) -> Callable[..., int]:
    def start(
        tensor: Any,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        check_dense(tensor)
        tracker, out = tracker_of(group_of(process_set)), tensor if in_place else None
        root = rank_within(process_set, root_rank, "root_rank")
        call = tracker.start("broadcast", tensor, root=root, out=out, name=name or None)
        return new_handle([call])

    start.__name__ = start.__qualname__ = "broadcast_async" + "_" * in_place
    return start


broadcast_async = _broadcast_starter(in_place=False)
broadcast_async_ = _broadcast_starter(in_place=True)
broadcast_ = blocking(broadcast_async_)


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The tensor of `root_rank`, which is a rank in the whole job. Differentiable."""
    check_dense(tensor)
    group, root = group_of(process_set), rank_within(process_set, root_rank, "root_rank")
    backward = partial(_collectives.broadcast_gradient, op="avg", root=root, group=group)
    return _collectives.run_with_gradient(
        "broadcast", tensor, group, backward, root=root, name=name or None
    )


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    tracker = tracker_of(group_of(process_set))
    root = rank_within(process_set, root_rank, "root_rank")
    return tracker.run("broadcast_object", obj, root=root, name=name or None)


def alltoall_async(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Starts an alltoall, whose result is the output and the number of rows from each rank."""
    check_dense(tensor)
    tracker = tracker_of(group_of(process_set))
    size, device = tracker.group.size(), getattr(splits, "device", "cpu")
    if splits is None or not len(splits):
        if not tensor.dim() or len(tensor) % size:
            raise ValueError(
                f"alltoall cannot share a tensor of shape {list(tensor.shape)} equally among "
                f"{size} ranks. Pass splits, the number of rows for each rank."
            )
        # Still sent as splits, because ranks may differ in their number of rows.
        splits = [len(tensor) // size] * size
    sent = splits.tolist() if hasattr(splits, "tolist") else list(splits)
    rows = tracker.start("all_to_all", tensor, splits=sent, name=part_name(name, "rows"))
    counts = torch.tensor(sent, dtype=torch.int32, device="cpu")
    calls = [rows, tracker.start("all_to_all", counts, name=part_name(name, "splits"))]
    return new_handle(calls, lambda output, received: (output, received.to(device)))


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends rank r the next `splits[r]` rows. Given `splits`, also returns those received."""
    received = None

    def forward(x: Any) -> list[Any]:
        nonlocal received
        output, received = synchronize(alltoall_async(x, splits, name, process_set))
        return [output]

    (output,) = _collectives.with_gradients(
        forward, lambda grad: alltoall(grad, received, None, process_set)[:1], tensor
    )
    return output if splits is None else (output, received)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    tracker_of(group_of(process_set)).run("barrier")
