"""Elastic training with PyTorch: a `State` that knows what each of its objects needs."""

from typing import Any

import torch

import kungfu.elastic
from kungfu._frameworks._torch_optimizers import parameters_of
from kungfu.elastic import PerRank

__all__ = ["State"]


class State(kungfu.elastic.State):
    """A model, its optimizer, and other fields such as schedulers, samplers or a `GradScaler`."""

    def __init__(self, model: Any = None, optimizer: Any = None, **fields: Any) -> None:
        super().__init__(**declare_per_rank({"model": model, "optimizer": optimizer, **fields}))


def declare_per_rank(fields: dict[str, Any]) -> dict[str, Any]:
    """Declares per-rank the optimizers and models that an algorithm lets differ between ranks."""
    optimizers = [x for x in fields.values() if isinstance(x, torch.optim.Optimizer)]
    local = [x for x in optimizers if not getattr(x, "has_shared_weights", True)]
    own_weights = {parameter for optimizer in local for parameter in parameters_of(optimizer)}
    prepared = {}
    for name, value in fields.items():
        if isinstance(value, torch.nn.Module):
            is_shared = own_weights.isdisjoint(value.parameters())
        else:
            is_shared = getattr(value, "has_shared_state", True)
        prepared[name] = value if is_shared else PerRank(value, inherit=True)
    return prepared
