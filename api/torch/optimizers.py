"""Distributed optimizers under KungFu's names."""

from collections.abc import Iterable
from typing import Any

from kungfu.torch._optimizer import DistributedOptimizer

__all__ = ["SynchronousSGDOptimizer"]


def SynchronousSGDOptimizer(
    optimizer: Any, named_parameters: Iterable[tuple[str, Any]] | None, op: str | None = None
) -> Any:
    """`DistributedOptimizer`, but by default it applies the **sum** of the ranks' gradients.

    That is KungFu's behaviour, and acts as a learning rate multiplied by the number of ranks.
    Pass `op="avg"` for the mean.
    """
    return DistributedOptimizer(optimizer, named_parameters, op="sum" if op is None else op)
