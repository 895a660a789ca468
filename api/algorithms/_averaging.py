"""The algorithms that all-reduce. w is a rank's weights, and g its gradient."""

from collections.abc import Iterable, Mapping
from typing import Any

from kungfu._core import ErrorFeedback, Flat, Group, check_compression
from kungfu.algorithms._algorithm import Algorithm
from kungfu.collective.arguments import check_count, check_number
from kungfu.monitors._gradients import GradientMonitor


class _GradientAveraging(Algorithm):
    """Lets an algorithm send its gradients with a `compression`, and feeds the error back."""

    compression: str | None = None
    _feedback: ErrorFeedback | None = None

    def drop_exchanges(self) -> None:
        self._feedback = None

    def _reduce_gradients(self, group: Group, gradients: Flat) -> None:
        if self.compression is None:
            return super()._reduce_gradients(group, gradients)
        feedback = self._feedback = self._feedback or ErrorFeedback()
        calls = self.calls_in(group, "the gradients")
        calls.all_reduce(gradients, op="avg", out=gradients, compression=feedback)
        feedback.clear_unless_finite([gradients])


class SynchronousSGD(_GradientAveraging):
    """Replaces the gradients with their mean, and shows both to the `monitors`."""

    needs_gradients = True

    def __init__(
        self,
        monitors: Iterable[GradientMonitor] = (),
        *,
        compression: str | None = None,
        group: Group | None = None,
    ) -> None:
        super().__init__(group=group)
        self.compression = check_compression(compression)
        self.monitors = list(monitors) if isinstance(monitors, Iterable) else [monitors]
        for monitor in self.monitors:
            if not isinstance(monitor, GradientMonitor):
                raise TypeError(
                    f"monitors must hold a GradientNoiseScale or GradientVariance, not {monitor!r}"
                )
            if monitor.chosen_group is not group:
                raise ValueError("A monitor must be given the same group as its algorithm.")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"monitors": [each.state_dict() for each in self.monitors]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        # Monitors may be added or dropped between runs.
        saved = list(state["monitors"])
        for monitor in self.monitors:
            if fitting := [each for each in saved if each["kind"] == type(monitor).__name__]:
                monitor.load_state_dict(fitting[0])
                saved.remove(fitting[0])

    def _settings(self) -> dict[str, Any]:
        monitors = [(type(each).__name__, each.interval) for each in self.monitors]
        return {"monitors": monitors, "compression": self.compression}

    def _reduce_gradients(self, group: Group, gradients: Flat) -> None:
        own = gradients
        if sum(monitor.is_due() for monitor in self.monitors):
            own = self._scratch_like(gradients)
            own[:] = gradients
        super()._reduce_gradients(group, gradients)
        for monitor in self.monitors:
            monitor.update(own, gradients)


class SynchronousAveraging(Algorithm):
    """Synchronous model averaging (SMA): w += alpha * (mean(w) - w), then apply g."""

    _compared: tuple[str, ...] = ("alpha",)

    def __init__(self, alpha: float = 0.1, *, group: Group | None = None) -> None:
        super().__init__(group=group)
        self.alpha = check_number(alpha, "alpha", 0, 1)

    @property
    def needs_weights_before(self) -> bool:
        return True

    @property
    def takes_gpu_tensors(self) -> bool:
        return type(self) in (SynchronousAveraging, AdaptiveSGD)

    def _update_before(self, group: Group, weights: Flat) -> None:
        pull = self.calls_in(group).all_reduce(weights, op="avg", out=self._scratch_like(weights))
        pull -= weights
        pull *= self.alpha
        weights += pull


class AdaptiveSGD(SynchronousAveraging, _GradientAveraging):
    """SMA for `change_step` steps. Then all take rank 0's model, and apply the mean gradient."""

    _compared = "change_step", "alpha", "compression"

    def __init__(
        self,
        change_step: int,
        alpha: float = 0.1,
        *,
        compression: str | None = None,
        group: Group | None = None,
    ) -> None:
        super().__init__(alpha, group=group)
        self.compression = check_compression(compression)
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

    _compared = ("period",)

    def __init__(self, period: int = 8, *, group: Group | None = None) -> None:
        super().__init__(group=group)
        self.period = check_count(period, "period")

    @property
    def needs_weights_after(self) -> bool:
        return (self.step + 1) % self.period == 0

    @property
    def takes_gpu_tensors(self) -> bool:
        return type(self) is LocalSGD

    def _update_after(self, group: Group, weights: Flat) -> None:
        self.calls_in(group).all_reduce(weights, op="avg", out=weights)
