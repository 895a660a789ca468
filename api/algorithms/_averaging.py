"""The algorithms that all-reduce the weights. w is a rank's weights, and g its gradient."""

from typing import Any

from kungfu._core import Flat, Group
from kungfu.algorithms._algorithm import Algorithm
from kungfu.collective.arguments import check_count, check_number


class SynchronousAveraging(Algorithm):
    """Synchronous model averaging (SMA): w += alpha * (mean(w) - w), then apply g."""

    def __init__(self, alpha: float = 0.1, *, group: Group | None = None) -> None:
        super().__init__(group=group)
        self.alpha = check_number(alpha, "alpha", 0, 1)

    @property
    def needs_weights_before(self) -> bool:
        return True

    def _settings(self) -> dict[str, Any]:
        return {"alpha": self.alpha}

    def _update_before(self, group: Group, weights: Flat) -> None:
        pull = self.calls_in(group).all_reduce(weights, op="avg", out=self._scratch_like(weights))
        pull -= weights
        pull *= self.alpha
        weights += pull


class AdaptiveSGD(SynchronousAveraging):
    """SMA for `change_step` steps. Then all take rank 0's model, and apply the mean gradient."""

    def __init__(self, change_step: int, alpha: float = 0.1, *, group: Group | None = None) -> None:
        super().__init__(alpha, group=group)
        self.change_step = check_count(change_step, "change_step", 0)
        self._first_step_in_group = 0

    @property
    def needs_gradients(self) -> bool:
        return self.step >= self.change_step

    @property
    def needs_weights_before(self) -> bool:
        return self.step < self.change_step or self.needs_same_optimizer_state

    @property
    def needs_same_optimizer_state(self) -> bool:
        # Again after a resize, when ranks may have rolled back to different steps.
        return self.step == max(self.change_step, self._first_step_in_group)

    def _settings(self) -> dict[str, Any]:
        return {"change_step": self.change_step, "alpha": self.alpha}

    def _start_in(self, group: Group) -> None:
        super()._start_in(group)
        self._first_step_in_group = self.step

    def _update_before(self, group: Group, weights: Flat) -> None:
        if self.step < self.change_step:
            super()._update_before(group, weights)
        else:
            self.calls_in(group).broadcast(weights, out=weights)


class LocalSGD(Algorithm):
    """Applies the local gradient, and averages the weights after every `period` steps."""

    def __init__(self, period: int = 8, *, group: Group | None = None) -> None:
        super().__init__(group=group)
        self.period = check_count(period, "period")

    @property
    def needs_weights_after(self) -> bool:
        return (self.step + 1) % self.period == 0

    def _settings(self) -> dict[str, Any]:
        return {"period": self.period}

    def _update_after(self, group: Group, weights: Flat) -> None:
        self.calls_in(group).all_reduce(weights, op="avg", out=weights)
