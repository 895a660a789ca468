"""Measures the work done per second, period by period."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import numpy as np

from kungfu._core import Group, Replica, resolve_group
from kungfu.collective.arguments import check_number


class Throughput(Replica):
    """Measures this rank's rate of samples, bytes or the like. `value` is the last period's."""

    _saved = "value", "reference"

    def __init__(self, *, group: Group | None = None) -> None:
        super().__init__("Throughput", group)
        self.reset()

    def reset(self) -> None:
        self.value = 0.0
        self.reference: float | None = None
        self._amount = self._seconds = 0.0

    def add(self, amount: float, seconds: float) -> None:
        amount, seconds = check_number(amount, "amount"), check_number(seconds, "seconds")
        self._amount += amount
        self._seconds += seconds

    @contextmanager
    def measure(self, amount: float) -> Iterator[None]:
        """Times the block, unless it raises."""
        started = perf_counter()
        yield
        self.add(amount, perf_counter() - started)

    @property
    def has_measured(self) -> bool:
        """Whether any time has been added in this period."""
        return self._seconds > 0

    def end_period(self) -> float:
        """The rate since the last call, or 0 if nothing was measured."""
        self.value = self._amount / self._seconds if self.has_measured else 0.0
        self._amount = self._seconds = 0.0
        return self.value

    def has_dropped(self, threshold: float = 0.8) -> bool:
        """Whether over half of the ranks are below `threshold` times their `reference`.

        Every rank must call it. The first `value` other than 0 that it sees becomes the reference.
        """
        threshold = check_number(threshold, "threshold", 0, 1)
        if self.reference is None and self.value:
            self.reference = self.value
        is_slow = self.reference is not None and self.value < threshold * self.reference
        calls = self._calls(resolve_group(self.chosen_group))
        return bool(2 * calls.all_reduce(np.array([int(is_slow)]))[0] > calls.size())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"period": [self._amount, self._seconds]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._amount, self._seconds = state["period"]
