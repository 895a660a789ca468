"""Policies that choose the number of ranks. A change takes place at a later `commit()`."""

import re
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from kungfu._core import calls_for, join_world
from kungfu.collective.arguments import check_count, check_number
from kungfu.policies._runner import Policy, PolicyRunner


def _parse_schedule(text: str) -> list[tuple[int, int]]:
    """KungFu's "size:steps,size:steps", as (size, steps)."""
    if not isinstance(text, str):
        raise TypeError(f'a schedule is a string such as "2:100,4:100", not {text!r}')
    stages = []
    for stage in text.strip().removesuffix(",").split(","):
        match = re.fullmatch(r"\s*([0-9]{1,18})\s*:\s*([0-9]{1,18})\s*", stage)
        if not match or not int(match[1]):
            raise ValueError(
                f"{stage.strip()!r} in the schedule is not size:steps with a size of 1 or more. "
                'A schedule reads like "2:100,4:100".'
            )
        stages.append((int(match[1]), int(match[2])))
    return stages


class ScheduledSize(Policy):
    """Follows a schedule: "2:100,4:100" is 2 ranks for 100 steps, then 4. The last size stays."""

    def __init__(self, schedule: str) -> None:
        self.stages = _parse_schedule(schedule)
        self._asked: int | None = None

    def size_at(self, step: int) -> int | None:
        """The size of the stage that holds `step`, or None past the last."""
        for size, steps in self.stages:
            if (step := step - steps) < 0:
                return size
        return None

    def before_train(self, run: PolicyRunner) -> None:
        self._asked = None  # A rollback may have undone the proposal.
        self.after_step(run)

    def after_step(self, run: PolicyRunner) -> None:
        size = self.size_at(run.step) or self.stages[-1][0]
        if size != (self._asked or join_world().size()):
            run.propose(size=size)
        self._asked = size


class ThroughputSize(Policy):
    """Adds one rank at a time, up to `most`, and gives back the first that does not pay.

    A rank pays if it adds `efficiency` times what each rank did before. Each size is judged by its
    median step, out of `every`.
    """

    def __init__(self, most: int, *, every: int = 50, efficiency: float = 0.5) -> None:
        self._most, self._every = check_count(most, "most"), check_count(every, "every")
        self._efficiency = check_number(efficiency, "efficiency", 0, 1)
        self._best: tuple[int, float] | None = None  # A size, and its samples per second.
        self._is_settled = False
        self._rates: list[float] = []
        self._measured: object = None

    def before_train(self, run: PolicyRunner) -> None:
        # A rollback or a restart may have undone the proposal.
        if not self._is_settled and self._best and self._best[0] == join_world().size():
            run.propose(size=self._best[0] + 1)

    def after_step(self, run: PolicyRunner) -> None:
        group = join_world()
        if self._measured != (group, run.batch_size):
            self._measured, self._rates = (group, run.batch_size), []
        if self._is_settled or (self._best is not None and self._best[0] == group.size()):
            return  # In the second case, the rank that was asked for has yet to join.
        self._rates.append(run.step_samples / run.step_seconds)
        if len(self._rates) < self._every:
            return
        size, own, self._rates = group.size(), statistics.median(self._rates), []
        rate = float(calls_for(group, "ThroughputSize").all_reduce(np.array([own]))[0])
        if self._best is not None and (smaller := self._best[0]) < size:
            if rate / self._best[1] - 1 < self._efficiency * (size - smaller) / smaller:
                self._is_settled = True
                return run.propose(size=smaller)
        self._best, self._is_settled = (size, rate), size >= self._most
        if not self._is_settled:
            run.propose(size=size + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "is_settled": self._is_settled}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best, self._is_settled = state["best"], state["is_settled"]
