"""The checks of a synchronous step. A few flags travel with the gradients and decide on them, so
that all ranks decide alike and a step makes no further call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from kungfu import Group
from kungfu._core import ObjectIdentity, calls_for
from kungfu.tensorflow._checks._drift import are_same, check_weights
from kungfu.tensorflow._host_calls import _any_backend as _host

# Horovod's scripts broadcast after the first batch, which may hold several steps.
_EARLY_STEPS, _CHECKS, _CHECK_EVERY = 7, (8, 16, 32, 64), 100

_CLIPPED = (
    "This rank's own gradients were clipped before the optimizer averaged them, which does not "
    "give the clipped mean. Pass the optimizer clipnorm, global_clipnorm or clipvalue, or take the "
    "gradients from hvd.DistributedGradientTape. To clip each rank's own on purpose, average them "
    "with group_all_reduce, and use a plain optimizer."
)


class Replica:
    """This rank's copy of what one optimizer or tape trains."""

    def __init__(self, kind: str, first_check: int = 1) -> None:
        self.identity = ObjectIdentity(kind)
        self.is_early = True  # on any rank, at the last step
        self.tape: tuple[Callable[[], Group], list[Any]] | None = None  # its group and variables
        self.has_clipped_gradients = False
        self.has_own_sums = False  # of passes that it has accumulated, and not yet sent
        self._steps, self._first_check = 0, first_check

    def expect_broadcast_after(self, steps: int) -> None:
        self._steps = 1 - steps

    def calls_in(self, group: Group) -> Group:
        return calls_for(group, self.identity.name(group))

    def flags(self) -> Any:
        self._steps += 1
        is_early = self._steps <= _EARLY_STEPS
        is_due = self._steps in _CHECKS or not self._steps % _CHECK_EVERY
        is_due |= is_early and self._steps >= self._first_check
        return np.array([is_due, is_early, self.has_clipped_gradients], "float32")

    def read(self, group: Group, combined: Any, own_gradients: Sequence[Any]) -> bool:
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

        _host.branch(is_due, check, lambda: [is_due])
