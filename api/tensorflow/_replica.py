"""The checks of a synchronous step. A few flags travel with the gradients and decide on them, so
that all ranks decide alike and a step makes no further call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from kungfu import Group
from kungfu._pairing import Identity, calls_for
from kungfu.tensorflow import _host
from kungfu.tensorflow._drift import are_same, check_weights

# Horovod's scripts broadcast after the first batch, which may hold several steps.
_EARLY_CHECKS, _CHECK_EVERY = (8, 16, 32, 64), 100

_CLIPPED = (
    "This rank's own gradients were clipped before the optimizer averaged them, which does not "
    "give the clipped mean. Pass the optimizer clipnorm, global_clipnorm or clipvalue, or take the "
    "gradients from hvd.DistributedGradientTape. To clip each rank's own on purpose, average them "
    "with group_all_reduce, and use a plain optimizer."
)


class Replica:
    """This rank's copy of what one optimizer or tape trains."""

    def __init__(self, kind: str) -> None:
        self.identity = Identity(kind)
        self.has_clipped_gradients = False
        self.has_own_sums = False  # of passes that it has accumulated, and not yet sent
        self._steps = 0

    def calls_in(self, group: Group) -> Group:
        return calls_for(group, self.identity.name(group))

    def flags(self) -> Any:
        self._steps += 1
        is_due = self._steps in _EARLY_CHECKS or not self._steps % _CHECK_EVERY
        is_too_early = self._steps < _EARLY_CHECKS[0]
        return np.array([is_due, is_too_early, self.has_clipped_gradients], "float32")

    def read(self, group: Group, combined: Any, own_gradients: Sequence[Any]) -> bool:
        """Takes the sum or mean of the ranks' `flags`. Gives whether to compare the weights."""
        is_due, is_too_early, has_clipped = combined
        if has_clipped and not are_same(group, own_gradients):
            raise ValueError(_CLIPPED)
        return bool(is_due and not is_too_early and group.size() > 1)


def check_if(
    is_due: Any, group: Callable[[], Group], variables: Sequence[Any], optimizer: Any
) -> None:
    def check() -> list[Any]:
        # JAX allows no assignment in a branch.
        check_weights(group, variables, optimizer, adopt=keras.backend.backend() != "jax")
        return [is_due]

    _host.branch(is_due, check, lambda: [is_due])
