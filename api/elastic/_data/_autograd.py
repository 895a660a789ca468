"""Follows a step's backward passes in torch, for `_empty_batches` and `_mean_losses`."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from kungfu._frameworks._torch_optimizers import parameters_of, reducers

# The first argument of each is the loss, or several.
BACKWARD_FUNCTIONS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def nodes_of(losses: Any) -> list[Any]:
    """The autograd nodes that backward will pass, in an order that depends only on the graph."""
    losses = [losses] if isinstance(losses, torch.Tensor) else losses
    nodes = list(dict.fromkeys(filter(None, (getattr(x, "grad_fn", None) for x in losses))))
    seen = set(nodes)
    for node in nodes:
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def reduced_parameters(nodes: list[Any]) -> list[tuple[Any, Any]]:
    """The parameters among the nodes that a `DistributedOptimizer` has, each with its reducer."""
    leaves = {node.variable for node in nodes if hasattr(node, "variable")}
    return [
        (parameter, reducer)
        for optimizer, reducer in reducers.items()
        for parameter in parameters_of(optimizer)
        if parameter in leaves
    ]


def eagerly() -> AbstractContextManager[Any]:
    """A context in which torch.compile runs code as it is, and does not compile it again."""
    if "torch._dynamo" not in sys.modules or not hasattr(torch.compiler, "set_stance"):
        return nullcontext()
    stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance
