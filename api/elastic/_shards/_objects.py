"""What bound objects need beside their state dicts, and the mistakes that only they show."""

from typing import Any

import numpy as np

from kungfu import Group, MismatchError
from kungfu._frameworks._torch_tensors import is_dtensor, is_module

_SAMPLED_ELEMENTS = 16
# Replicas may drift a little, as kernels round differently. Other weights are nothing alike.
_MOST_DIFFERENCE = 0.1


def identity_of(x: Any) -> Any:
    """What training changes, and stays the same object when a model is wrapped anew."""
    return next((p for p in x.parameters() if p.requires_grad), x) if is_module(x) else x


def watch_gradients(objects: dict[str, Any]) -> None:
    if parameters := [p for x in objects.values() if is_module(x) for p in x.parameters()]:
        from kungfu.elastic._snapshots._adapters._gradients import mark_unused_gradients

        mark_unused_gradients(parameters)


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
