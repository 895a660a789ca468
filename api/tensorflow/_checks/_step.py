"""Decides which checks a synchronous step makes.

A few flags travel with the gradients, so all ranks decide alike and a step makes no further call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from kungfu import Group
from kungfu._core import ObjectIdentity, calls_for
from kungfu.tensorflow._checks._drift import are_same, check_weights
from kungfu.tensorflow._host_calls._any_backend import branch

# Horovod's scripts broadcast after the first batch, which may hold several steps.
_EARLY_STEPS, _CHECKS, _CHECK_EVERY = 7, (8, 16, 32, 64), 100

_CLIPPED = (
    "This rank's own gradients were clipped before the optimizer averaged them, which does not "
    "give the clipped mean. Pass the optimizer clipnorm, global_clipnorm or clipvalue, or take the "
    "gradients from hvd.DistributedGradientTape. To clip each rank's own on purpose, average them "
    "with group_all_reduce, and use a plain optimizer."
)


class StepChecks:
    """Counts the steps of one optimizer or tape, and checks for drift and clipping when due."""

    def __init__(self, kind: str, first_check: int = 1) -> None:
        self.identity = ObjectIdentity(kind)
        self.is_early = True  # Whether any rank may yet broadcast, as of the last step.
        self.tape: tuple[Callable[[], Group], list[Any]] | None = None  # its group and variables
        self.has_clipped_gradients = False
        self.has_unsent_passes = False  # under gradient accumulation
        self._steps, self._first_check = 0, first_check

    def expect_broadcast_after(self, steps: int) -> None:
        self._steps = 1 - steps

    def calls_in(self, group: Group) -> Group:
        return calls_for(group, self.identity.name(group))

    def flags(self) -> Any:
        """Counts a step, and gives the numbers to reduce with its gradients."""
        self._steps += 1
        is_early = self._steps <= _EARLY_STEPS
        is_due = self._steps in _CHECKS or not self._steps % _CHECK_EVERY
        is_due |= is_early and self._steps >= self._first_check
        return np.array([is_due, is_early, self.has_clipped_gradients], "float32")

    def read_flags(self, group: Group, combined: Any, own_gradients: Sequence[Any]) -> bool:
        """Takes the sum or mean of the ranks' `flags`. Gives whether to compare the weights."""
        is_due, self.is_early, has_clipped = combined
        if has_clipped and not are_same(group, own_gradients):
            raise ValueError(_CLIPPED)
        return bool(is_due and group.size() > 1)

    def check_if(
        self, is_due: Any, group: Callable[[], Group], variables: Sequence[Any], optimizer: Any
    ) -> None:
        def check() -> list[Any]:
            adopt = keras.backend.backend() != "jax"  # which allows no assignment in a branch
            check_weights(group, variables, optimizer, adopt=adopt, is_early=lambda: self.is_early)
            return [is_due]

        branch(is_due, check, lambda: [is_due])
