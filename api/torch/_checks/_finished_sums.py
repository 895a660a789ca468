"""Keeps a gradient that has been summed over the ranks from being summed again.

A mean of means is the mean, but a sum of sums is not the sum. So before a backward pass adds to a
finished sum, or another optimizer takes it, each rank is left with only its share.
"""

import weakref
from typing import Any


class FinishedSum:
    """Whether one parameter's gradient is such a sum."""

    def __init__(self, parameter: Any) -> None:
        self._parameter = parameter
        self.forget()

    def forget(self) -> None:
        self._ranks, self._maker = 1, ""
        # After a step, the script may write a new gradient over it.
        self._spent: tuple[weakref.ref[Any], int] | None = None

    @property
    def is_whole(self) -> bool:
        return self._ranks > 1 or self._parameter.grad is None

    def note(self, maker: str, ranks: int) -> None:
        self.forget()
        if self._parameter.grad is not None:
            self._ranks, self._maker = ranks, maker

    def note_step(self) -> None:
        if self._ranks > 1 and self._spent is None and (grad := self._parameter.grad) is not None:
            self._spent = weakref.ref(grad), grad._version

    def take_share(self, reducer: str = "") -> None:
        """The reducer that made a spent sum takes the gradient for a new one, set by hand."""
        grad, spent = self._parameter.grad, self._spent
        if self._ranks > 1 and grad is not None:
            is_intact = spent is not None and spent[1] == grad._version and spent[0]() is grad
            if spent is None or (is_intact and reducer != self._maker):
                grad.detach().div_(self._ranks)
        self.forget()
