"""The base class of update rules, and how to find those of an optimizer or a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from kungfu import Group
from kungfu.tensorflow._checks._step import StepChecks
from kungfu.tensorflow._internals._keras import any_clipped, ranks_under_ddp
from kungfu.tensorflow._models import optimizers_of
from kungfu.tensorflow._updates._weighting import weighed_gradients

Apply = Callable[[list[Any]], None]

_UNDER_DDP = (
    "Keras has put this model in a DistributedDataParallel, because torch.distributed is "
    "initialised. That averages all ranks' gradients, and this optimizer needs each rank's own. "
    "Leave out init_process_group(), or use SynchronousSGDOptimizer."
)


class UpdateRule(ABC):
    """What a distributed optimizer does around the plain optimizer's step."""

    algorithm: Any = None
    op = "avg"
    _is_running = False

    def __init__(self, group: Callable[[], Group]) -> None:
        self.group, self.checks = group, StepChecks("distributed optimizer")

    @property
    @abstractmethod
    def is_synchronous(self) -> bool:
        """Whether the ranks always have the same weights."""

    def run(self, optimizer: Any, grads: list[Any], variables: list[Any], apply: Apply) -> None:
        """Takes one step. `apply` runs the plain optimizer on the gradients that it is given."""
        # A LossScaleOptimizer shares its rule with the optimizer inside it, which skips it.
        if self._is_running:
            apply(grads)
            return
        if (ranks := ranks_under_ddp()) > 1 and not self._allows_ddp(ranks):
            raise ValueError(_UNDER_DDP)
        self.checks.has_clipped_gradients = any_clipped(grads)
        self._is_running = True
        try:
            self._step(optimizer, weighed_gradients(grads), variables, apply)
        finally:
            self._is_running = False

    def synchronize(self, variables: list[Any]) -> None:  # noqa: B027
        """Gives all ranks the same weights, if the rule lets them differ."""

    def average_accumulated(self, optimizer: Any) -> None:  # noqa: B027
        """Makes any one rank's accumulated gradients stand for those of all."""

    def _allows_ddp(self, ranks: int) -> bool:
        """Whether it steps the same if so many ranks have averaged their gradients already."""
        return False

    @abstractmethod
    def _step(self, optimizer: Any, grads: list[Any], variables: list[Any], apply: Apply) -> None:
        """Calls `apply` exactly once."""


def rule_of(optimizer: Any) -> UpdateRule | None:
    return getattr(optimizer, "_kungfu_rule", None)


def rules_of(model: Any) -> list[tuple[UpdateRule, Any]]:
    """The rules of the model's distributed optimizers, each with its optimizer."""
    return [(rule, x) for x in optimizers_of(model).values() if (rule := rule_of(x))]
