"""Elastic training with PyTorch: a `State` that knows what each of its objects needs."""

from typing import Any

import torch

import kungfu.elastic
from kungfu.elastic import PerRank

__all__ = ["State"]


class State(kungfu.elastic.State):
    """Other fields may be schedulers, samplers, a `GradScaler`, or what any `State` takes."""

    def __init__(self, model: Any = None, optimizer: Any = None, **fields: Any) -> None:
        super().__init__(**_prepare({"model": model, "optimizer": optimizer, **fields}))


def _prepare(fields: dict[str, Any]) -> dict[str, Any]:
    """Declares per-rank the optimizers and models that an algorithm lets differ between ranks."""
    optimizers = [x for x in fields.values() if isinstance(x, torch.optim.Optimizer)]
    own_weights = {
        parameter
        for optimizer in optimizers
        if not getattr(optimizer, "_weights_are_shared", True)
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    prepared = {}
    for name, value in fields.items():
        if isinstance(value, torch.nn.parallel.DistributedDataParallel):
            raise TypeError(
                f"{name} is a DistributedDataParallel, whose process group cannot change size. "
                "Pass the plain model, and wrap its optimizer in DistributedOptimizer."
            )
        if isinstance(value, torch.nn.Module):
            is_shared = own_weights.isdisjoint(value.parameters())
        else:
            is_shared = getattr(value, "_state_is_shared", True)
        prepared[name] = value if is_shared else PerRank(value, inherit=True)
    return prepared
