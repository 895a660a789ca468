"""Horovod's calls on models, optimizers and objects."""

from typing import Any

import kungfu.torch
from kungfu.horovod._process_sets import ProcessSet, global_process_set, group_of, rank_within
from kungfu.torch._calls._tracker import tracker_of


def broadcast_parameters(params: Any, root_rank: int) -> None:
    """Overwrites a state dict's or a list's tensors with those of `root_rank`."""
    kungfu.torch.broadcast_parameters(params, root_rank)


def broadcast_optimizer_state(optimizer: Any, root_rank: int, model: Any = None) -> None:
    """Gives every rank the optimizer state and options of `root_rank`. `model` is not needed."""
    kungfu.torch.broadcast_optimizer_state(optimizer, root_rank)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    tracker = tracker_of(group_of(process_set))
    root = rank_within(process_set, root_rank, "root_rank")
    return tracker.run("broadcast_object", obj, root=root, name=name or None)


def allgather_object(obj: Any, name: str | None = None) -> Any:
    return tracker_of(None).run("all_gather_object", obj, name=name or None)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    tracker_of(group_of(process_set)).run("barrier")


def join(device: int = -1) -> int:
    """As `kungfu.torch.join`. `device` is not needed: the zeros come from host memory."""
    return kungfu.torch.join()
