"""A policy that sizes the batch by the gradient noise scale, which grows as the loss falls."""

import math
from collections.abc import Mapping
from typing import Any

from kungfu._core import join_world
from kungfu.collective.arguments import check_count, check_number
from kungfu.monitors import GradientNoiseScale
from kungfu.policies._runner import Policy, PolicyRunner


class NoiseScaleBatchSize(Policy):
    """Every `every` steps, doubles or halves the batch towards `ratio` times the noise scale.

    `least` and `most` bound one rank's batch. `least` is by default the batch at the start.
    """

    def __init__(
        self,
        monitor: GradientNoiseScale,
        *,
        most: int,
        least: int | None = None,
        every: int = 50,
        ratio: float = 1.0,
    ) -> None:
        if not isinstance(monitor, GradientNoiseScale):
            raise TypeError(f"monitor must be a GradientNoiseScale, not {monitor!r}")
        self._monitor = monitor
        self._least = None if least is None else check_count(least, "least")
        self._most = check_count(most, "most", self._least or 1)
        self._every, self._ratio = check_count(every, "every"), check_number(ratio, "ratio")

    def before_step(self, run: PolicyRunner) -> None:
        self._monitor.batch_size = run.batch_size

    def after_step(self, run: PolicyRunner) -> None:
        if self._least is None:
            self._least = min(run.batch_size, self._most)
        if run.step % self._every:
            return
        if not self._monitor.step:
            raise ValueError(
                "NoiseScaleBatchSize's monitor has seen no gradients. Pass the one that the "
                "optimizer updates."
            )
        if self._monitor.value is None:
            return
        wanted, batch = self._ratio * self._monitor.value / join_world().size(), run.batch_size
        # The gap between the two limits keeps a noisy estimate from going back and forth.
        if wanted > math.sqrt(2) * batch:
            batch *= 2
        elif wanted < batch / 2:
            batch //= 2
        if (batch := min(max(batch, self._least), self._most)) != run.batch_size:
            run.propose(batch_size=batch)

    def state_dict(self) -> dict[str, Any]:
        return {"least": self._least}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._least = self._least or state["least"]
