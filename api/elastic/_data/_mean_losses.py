"""Finds out with what factors a step's mean losses enter its gradients, in torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.overrides import TorchFunctionMode

from kungfu._frameworks._torch_private import reduction_of
from kungfu.elastic._data._autograd import BACKWARD_FUNCTIONS, eagerly, nodes_of, reduced_parameters

_MEAN, _SUM = 1, 2  # torch's numbers for a loss's `reduction`


@contextmanager
def recording_means(factors: list[float | None], losses: list[float]) -> Iterator[None]:
    """Appends each backward pass's factors and loss to the lists. A sum's factor is None."""
    with eagerly(), _MeanLossMode(factors, losses):
        yield


class _MeanLossMode(TorchFunctionMode):  # type: ignore[misc]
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
                if (reduction := _kind_of_reduction(node)) in (_MEAN, _SUM):
                    node.register_prehook(partial(self._note, reduction))
        return function(*args, **(kwargs or {}))

    def _note(self, reduction: int, gradients: Any) -> None:
        if gradients[0] is not None and gradients[0].dim() == 0:
            self._factors.append(gradients[0].item() if reduction == _MEAN else None)


def _kind_of_reduction(node: Any) -> int | None:
    named = {"MeanBackward": _MEAN, "SumBackward": _SUM}.get(node.name().rstrip("01"))
    return named or reduction_of(node)
