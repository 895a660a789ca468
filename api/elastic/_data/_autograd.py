"""Follows a step's backward passes in torch: their nodes, and the factors on their mean losses."""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kungfu._frameworks._torch_optimizers import parameters_of, reducers
from kungfu._frameworks._torch_private import reduction_of

# The first argument of each is the loss, or several.
BACKWARD_FUNCTIONS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_MEAN, _SUM = 1, 2  # torch's numbers for a loss's `reduction`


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


class MeanLossMode(TorchFunctionMode):  # type: ignore[misc]
    """Appends each backward pass's factors and loss to the lists. A sum's factor is None."""

    def __init__(self, factors: list[float | None], losses: list[float]) -> None:
        super().__init__()
        self._factors, self._losses = factors, losses

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A script that reduces its gradients itself may weight them afterwards.
        if function is BACKWARD_FUNCTIONS[0] and reduced_parameters(nodes := nodes_of(args[0])):
            self._losses.append(args[0].sum().item())
            for node in nodes:
                named = {"MeanBackward": _MEAN, "SumBackward": _SUM}.get(node.name().rstrip("01"))
                if (reduction := named or reduction_of(node)) in (_MEAN, _SUM):
                    node.register_prehook(partial(self._note, reduction))
        return function(*args, **(kwargs or {}))

    def _note(self, reduction: int, gradients: Any) -> None:
        if gradients[0] is not None and gradients[0].dim() == 0:
            self._factors.append(gradients[0].item() if reduction == _MEAN else None)
