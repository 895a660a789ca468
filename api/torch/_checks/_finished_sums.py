"""Keeps a gradient that has been summed over the ranks from being summed again.

A mean of means is the mean, but a sum of sums is not the sum. So before a backward pass adds to a
finished sum, or another optimizer takes it, each rank is left with only its share.
"""

import weakref
from typing import Any

from kungfu._frameworks._torch_private import version_of


class FinishedSum:
    """Remembers whether one parameter's gradient is such a sum, and which optimizer made it."""

    def __init__(self, parameter: Any) -> None:
        self._parameter = parameter
        self.forget()

    def forget(self) -> None:
        self._ranks, self._maker = 1, ""
        # The sum and its version, once a step has used it. The script may then write over it.
        self._used: tuple[weakref.ref[Any], int] | None = None

    @property
    def is_complete(self) -> bool:
        return self._ranks > 1 or self._parameter.grad is None

    def note(self, maker: str, ranks: int) -> None:
        self.forget()
        if self._parameter.grad is not None:
            self._ranks, self._maker = ranks, maker

    def note_step(self) -> None:
        if self._ranks > 1 and self._used is None and (grad := self._parameter.grad) is not None:
            self._used = weakref.ref(grad), version_of(grad)

    def take_share(self, reducer: str = "") -> None:
        """Divides a finished sum by the number of ranks.

        To the reducer that made it, one that a step has used is a new gradient, set by hand.
        """
        grad, used = self._parameter.grad, self._used
        if self._ranks > 1 and grad is not None:
            is_intact = used is not None and used[1] == version_of(grad) and used[0]() is grad
            if used is None or (is_intact and reducer != self._maker):
                grad.detach().div_(self._ranks)
        self.forget()
