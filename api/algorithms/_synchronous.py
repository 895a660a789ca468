"""Synchronous SGD: every rank applies the mean gradient."""

from collections.abc import Iterable, Mapping
from typing import Any

from kungfu._core import Flat, Group
from kungfu.algorithms._algorithm import Algorithm
from kungfu.monitors._gradients import GradientMonitor


class SynchronousSGD(Algorithm):
    """Replaces the gradients with their mean, and shows both to the `monitors`."""

    needs_gradients = True

    def __init__(
        self, monitors: Iterable[GradientMonitor] = (), *, group: Group | None = None
    ) -> None:
        super().__init__(group=group)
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
        return {"monitors": [(type(each).__name__, each.interval) for each in self.monitors]}

    def _reduce_gradients(self, group: Group, gradients: Flat) -> None:
        own = gradients
        if sum(monitor.is_due() for monitor in self.monitors):
            own = self._scratch_like(gradients)
            own[:] = gradients
        super()._reduce_gradients(group, gradients)
        for monitor in self.monitors:
            monitor.update(own, gradients)
