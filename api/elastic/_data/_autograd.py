"""Follows a step's backward passes in torch: their nodes, and the factors on their mean losses."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from kungfu._frameworks._torch_optimizers import parameters_of, reducers
from kungfu._frameworks._torch_private import reduction_of

# The first argument of each is the loss, or several.
BACKWARD_FUNCTIONS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_MEAN, _SUM = 1, 2  # torch's numbers for a loss's `reduction`
# Gives the lists to which a backward pass appends its factors and its loss.
_Lists = Callable[[], tuple[list[float | None], list[float]]]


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


def is_sharded(module: Any) -> bool:
    """Whether `fully_shard` was applied to this very module."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def eagerly() -> AbstractContextManager[Any]:
    """A context in which torch.compile runs code as it is, and does not compile it again."""
    if "torch._dynamo" not in sys.modules or not hasattr(torch.compiler, "set_stance"):
        return nullcontext()
    stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
    return stance


@contextmanager
def watching_mean_losses(lists: _Lists) -> Iterator[None]:
    """Notes the backward passes whose gradients the ranks combine. A sum's factor is None."""
    mode = _MeanLossMode(lists)
    with eagerly(), mode, register_module_forward_pre_hook(mode.note_module):
        yield


class _MeanLossMode(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, lists: _Lists) -> None:
        super().__init__()
        self._lists = lists
        self._has_parallel_model = False

    def note_module(self, module: Any, _: Any) -> None:
        if isinstance(module, DistributedDataParallel) or is_sharded(module):
            self._has_parallel_model = True

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        nodes = nodes_of(args[0]) if function is BACKWARD_FUNCTIONS[0] else []
        # A script that reduces its gradients itself may weight them afterwards.
        if nodes and (self._has_parallel_model or reduced_parameters(nodes)):
            self._lists()[1].append(args[0].sum().item())
            for node in nodes:
                named = {"MeanBackward": _MEAN, "SumBackward": _SUM}.get(node.name().rstrip("01"))
                if (reduction := named or reduction_of(node)) in (_MEAN, _SUM):
                    node.register_prehook(partial(self._note, reduction))
        return function(*args, **(kwargs or {}))

    def _note(self, reduction: int, gradients: Any) -> None:
        if gradients[0] is not None and gradients[0].dim() == 0:
            self._lists()[0].append(gradients[0].item() if reduction == _MEAN else None)
