"""Routes collectives round a link that has become slow."""

import logging
from typing import Any

import numpy as np

from kungfu._core import Group, calls_for, core_of, join_world
from kungfu.collective.arguments import check_count, check_number
from kungfu.monitors import Throughput, minimum_spanning_tree
from kungfu.policies._runner import Policy, PolicyRunner

logger = logging.getLogger("kungfu")


class SwitchStrategy(Policy):
    """When throughput drops, tries the minimum spanning tree of the latencies between the ranks.

    Every `every` steps it asks `Throughput.has_dropped(threshold)`. The network may not be the
    cause, so a tree that is no faster over the next period is given up. `tree` is the one in use.
    """

    def __init__(self, *, every: int = 50, threshold: float = 0.8) -> None:
        self._every = check_count(every, "every")
        self._threshold = check_number(threshold, "threshold", 0, 1)
        self.tree: list[int] | None = None
        self._throughput = Throughput()
        self._steps = 0
        # While a tree is on trial: the rate to beat, and the strategy and tree to go back to.
        self._trial: tuple[float, Any, list[int] | None] | None = None
        self._group: Group | None = None
        self._batch_size = 0

    def after_step(self, run: PolicyRunner) -> None:
        group = join_world()
        if group is not self._group:
            self.tree = None  # A resize has put the job's own strategy back.
        if (group, run.batch_size) != (self._group, self._batch_size):
            self._group, self._batch_size = group, run.batch_size
            self._steps, self._trial = 0, None
            self._throughput.reset()
            return  # The first step pays for connections and buffers.
        self._throughput.add(run.step_samples, run.step_seconds)
        self._steps += 1
        if self._steps % self._every:
            return
        own = np.array([self._throughput.end_period()])
        rate = float(calls_for(group, "SwitchStrategy").all_reduce(own)[0])
        if self._trial is not None:
            (to_beat, strategy, tree), self._trial = self._trial, None
            if rate <= to_beat:
                self._switch(group, strategy, tree, "the new tree was no faster")
            self._throughput.reset()
        elif self._throughput.has_dropped(self._threshold):
            self._trial = rate, core_of(group).engine.compiler.strategy, self.tree
            tree = minimum_spanning_tree()
            self._switch(group, tree, tree, f"throughput fell to {rate:.4g} samples/s")

    def _switch(self, group: Group, strategy: Any, tree: list[int] | None, reason: str) -> None:
        group.set_strategy(strategy)
        self.tree = tree
        if group.rank() == 0:
            logger.info("switching to %s, because %s", tree or "the job's strategy", reason)
