"""What bound objects need beside their state dicts, and the mistakes that only they show."""

import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from kungfu import Group, MismatchError
from kungfu._frameworks._checksums import quick_checksum
from kungfu._frameworks._torch_tensors import is_dtensor, is_module
from kungfu.elastic._shards._binding import split

_SAMPLED_ELEMENTS = 16
# Replicas may drift a little, as kernels round differently. Other weights are nothing alike.
_MOST_DIFFERENCE = 0.1


def identity_of(x: Any) -> Any:
    """What stays the same when a model is wrapped anew."""
    return next(x.parameters(), x) if is_module(x) else x


def reset_for_training(x: Any, bound_with: Collection[Any]) -> None:
    """Undoes what an object that has just been filled has from before."""
    if is_module(x):
        x.zero_grad()
    schedulers = sys.modules.get("torch.optim.lr_scheduler")
    if schedulers and isinstance(x, schedulers.LRScheduler) and x.optimizer not in bound_with:
        # Making it has set the rates of the first step.
        for group, rate in zip(x.optimizer.param_groups, x.get_last_lr(), strict=True):
            group["lr"] = rate


def watch_gradients(objects: dict[str, Any]) -> None:
    if parameters := [p for x in objects.values() if is_module(x) for p in x.parameters()]:
        from kungfu.elastic._snapshots._adapters._gradients import mark_unused_gradients

        mark_unused_gradients(parameters)


def checksum_of_parts(name: str, x: Any) -> int:
    return quick_checksum(*(part for _, part in (split({name: x})[1] or {}).values()))


def check_ranks_agree(group: Group, objects: dict[str, Any]) -> None:
    """Raises on every rank unless all have models of the same names, and alike where unsharded."""
    modules = {name: x for name, x in objects.items() if is_module(x)}
    parameters = dict(pair for name, x in modules.items() for pair in x.named_parameters(name))
    whole = [p.detach().flatten() for p in parameters.values() if not is_dtensor(p)]
    sample = np.array([x for p in whole for x in p[:_SAMPLED_ELEMENTS].abs().tolist()])
    names = [*objects, *parameters]
    first_names, first = group.broadcast_object((names, sample))
    differs = (names, len(sample)) != (first_names, len(first))
    differs = differs or np.abs(sample - first).sum() > _MOST_DIFFERENCE * first.sum()
    if ranks := np.flatnonzero(group.all_gather(bool(differs))).tolist():
        raise MismatchError(
            f"The bound objects of rank {ranks[0]} differ from those of rank 0, which would "
            "replace them.\nEvery rank must bind the same model. Only DTensors may differ."
        )
