"""What a distributed optimizer does around the plain optimizer's step."""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import keras

from kungfu import Group
from kungfu.tensorflow._checks._clipping import any_clipped
from kungfu.tensorflow._checks._step import Replica
from kungfu.tensorflow._updates._weighting import weighed_gradients

Apply = Callable[[list[Any]], None]

_UNDER_DDP = (
    "Keras has put this model in a DistributedDataParallel, because torch.distributed is "
    "initialised. That averages all ranks' gradients, and this optimizer needs each rank's own. "
    "Leave out init_process_group(), or use SynchronousSGDOptimizer."
)


class Rule(ABC):
    algorithm: Any = None
    op = "avg"
    _is_running = False

    def __init__(self, group: Callable[[], Group]) -> None:
        self.group, self.replica = group, Replica("distributed optimizer")

    @property
    @abstractmethod
    def is_synchronous(self) -> bool:
        """Whether the ranks always have the same weights."""

    def run(self, optimizer: Any, grads: list[Any], variables: list[Any], apply: Apply) -> None:
        """A LossScaleOptimizer shares its rule with the optimizer inside it, which skips it."""
        if self._is_running:
            apply(grads)
            return
        if (ranks := _ranks_under_ddp()) > 1 and not self._takes_mean_of(ranks):
            raise ValueError(_UNDER_DDP)
        self.replica.has_clipped_gradients = any_clipped(grads)
        self._is_running = True
        try:
            self._step(optimizer, weighed_gradients(grads), variables, apply)
        finally:
            self._is_running = False

    def synchronize(self, variables: list[Any]) -> None:  # noqa: B027
        """Gives all ranks the same weights, if the rule lets them differ."""

    def average_sums(self, optimizer: Any) -> None:  # noqa: B027
        """Makes any one rank's accumulated gradients stand for those of all."""

    def _takes_mean_of(self, ranks: int) -> bool:
        """Whether it steps the same if so many ranks have averaged their gradients already."""
        return False

    @abstractmethod
    def _step(self, optimizer: Any, grads: list[Any], variables: list[Any], apply: Apply) -> None:
        """Calls `apply` once, which runs the plain optimizer on the gradients it is given."""


def rule_of(optimizer: Any) -> Rule | None:
    return getattr(optimizer, "_kungfu_rule", None)


def innermost(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def optimizers_of(model: Any) -> dict[str, Any]:
    """By attribute: the one that it was compiled with, and any others, such as a GAN's."""
    return {name: x for name, x in sorted(vars(model).items()) if isinstance(x, keras.Optimizer)}


def rules_of(model: Any) -> list[tuple[Rule, Any]]:
    """Each with its optimizer."""
    return [(rule, x) for x in optimizers_of(model).values() if (rule := rule_of(x))]


def places_trained_by(optimizer: Any, model: Any) -> list[int]:
    """Where in `model.weights` the variables are that it was built for."""
    places = {id(variable): place for place, variable in enumerate(model.weights)}
    return [places[id(v)] for v in optimizer._trainable_variables if id(v) in places]


def _ranks_under_ddp() -> int:
    """An optimizer is not told its model, so only the stack shows what Keras has done to that."""
    dist = sys.modules.get("torch.distributed") if keras.backend.backend() == "torch" else None
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return 1
    frame = inspect.currentframe()
    while frame is not None:
        model = frame.f_locals.get("self")
        if isinstance(model, keras.Model) and getattr(model, "ddp_model", None) is not None:
            return int(model.ddp_model.process_group.size())
        frame = frame.f_back
    return 1
