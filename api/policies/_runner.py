"""Runs policies' hooks, and makes what any rank proposes happen on all ranks at the same step."""

import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kungfu import Group, elastic
from kungfu._core import Replica, check_stamp, join_world
from kungfu.collective.arguments import check_count
from kungfu.collective.strategies import StrategyChoice, resolve_strategy

logger = logging.getLogger("kungfu")


class Policy:
    """Hooks into training. All ranks run the overrides, so they may make collective calls."""

    def before_train(self, run: "PolicyRunner") -> None: ...
    def before_epoch(self, run: "PolicyRunner") -> None: ...
    def before_step(self, run: "PolicyRunner") -> None: ...
    def after_step(self, run: "PolicyRunner") -> None: ...
    def after_epoch(self, run: "PolicyRunner") -> None: ...
    def after_train(self, run: "PolicyRunner") -> None: ...

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps and a joiner takes over."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class PolicyRunner(Replica):
    """Runs policies. Every rank calls the six hooks from its loop. `batch_size` is one rank's.

    The ranks agree on proposals after every `agree_every` steps, and around epochs. `step`, `epoch`
    and `samples` count what is complete, the last over all ranks and as of the last agreement.
    """

    _saved = "step", "epoch", "samples", "batch_size", "stopped", "_is_training", "_is_in_epoch"

    def __init__(
        self, policies: Iterable[Policy], *, batch_size: int, agree_every: int = 1
    ) -> None:
        super().__init__("PolicyRunner")
        self.policies = list(policies) if isinstance(policies, Iterable) else [policies]
        for policy in self.policies:
            if not isinstance(policy, Policy):
                raise TypeError(f"policies must hold instances of Policy, not {policy!r}")
        self.batch_size = check_count(batch_size, "batch_size")
        self.agree_every = check_count(agree_every, "agree_every")
        self.step = self.epoch = self.samples = 0
        self.stopped = False
        self.step_samples, self.step_seconds = 0, 0.0  # This rank's, in the last step.
        # An elastic loop starts again from the top after a resize, in the middle of both.
        self._is_training = self._is_in_epoch = False
        self._proposals: dict[str, Any] = {}
        self._uncounted_samples = 0
        self._step_began = time.perf_counter()

    def propose(
        self,
        *,
        batch_size: int | None = None,
        size: int | None = None,
        strategy: StrategyChoice | None = None,
        stop: bool = False,
    ) -> None:
        """Asks for a change, from any one rank. Where ranks differ, the lowest rank wins."""
        proposals: dict[str, Any] = {"stop": True} if stop else {}
        if batch_size is not None:
            proposals["batch_size"] = check_count(batch_size, "batch_size")
        if size is not None:
            proposals["size"] = check_count(size, "size")
        if strategy is not None:
            resolve_strategy(strategy, join_world().size())  # So that only its author fails.
            proposals["strategy"] = strategy
        self._proposals |= proposals

    def before_train(self) -> None:
        """Runs the hooks each time, so that a joiner's or a resumed job's policies see it too."""
        group = join_world()
        if group is not self._group and not self._start_in(group, is_starting=True):
            return  # We have joined ranks that are in the middle of their loop.
        if not self._is_training:
            self._is_training, self.stopped = True, False
        self._run("before_train")
        self._agree(group)

    def before_epoch(self) -> None:
        """Runs the hooks, unless the epoch began before a resize or a checkpoint."""
        group = self.prepare()
        if not self._is_in_epoch:
            self._is_in_epoch = True
            self._run("before_epoch")
            self._agree(group)

    def before_step(self) -> None:
        self.prepare()
        self._run("before_step")
        self._step_began = time.perf_counter()

    def after_step(self, samples: int | None = None) -> None:
        """Counts a step. `samples` is how many this rank trained on, if not `batch_size`."""
        self.step_seconds = time.perf_counter() - self._step_began
        group = self.prepare()
        self.step_samples = (
            self.batch_size if samples is None else check_count(samples, "samples", 0)
        )
        self._uncounted_samples += self.step_samples
        self.step += 1
        self._run("after_step")
        if self.step % self.agree_every == 0:
            self._agree(group)
        self._step_began = time.perf_counter()

    def after_epoch(self) -> None:
        group = self.prepare()
        self.epoch += 1
        self._is_in_epoch = False
        self._run("after_epoch")
        self._agree(group)

    def after_train(self) -> None:
        group = self.prepare()
        self._is_training = self._is_in_epoch = False
        self._run("after_train")
        self._agree(group)

    def state_dict(self) -> dict[str, Any]:
        policies = [[type(policy).__name__, policy.state_dict()] for policy in self.policies]
        return super().state_dict() | {"policies": policies}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_stamp(state, type(self).__name__)
        saved = [name for name, _ in state["policies"]]
        if saved != (own := [type(policy).__name__ for policy in self.policies]):
            raise ValueError(f"this state is of the policies {saved}, but the runner has {own}")
        super().load_state_dict(state)
        for policy, (_, policy_state) in zip(self.policies, state["policies"], strict=True):
            policy.load_state_dict(policy_state)
        self._proposals, self._uncounted_samples = {}, 0

    def _start_in(self, group: Group, *, is_starting: bool = False) -> bool:
        """Takes the newest state in a new group. Returns whether all are in `before_train`."""
        self._adopt_newest(group, self.step, self.epoch, self._is_training, self._is_in_epoch)
        self._group = group
        return bool(self._calls(group).all_reduce(np.array([int(is_starting)]), op="min")[0])

    def _run(self, hook: str) -> None:
        for policy in self.policies[:: -1 if hook.startswith("after") else 1]:
            getattr(policy, hook)(self)

    def _agree(self, group: Group) -> None:
        own = np.array([len(self._proposals), self._uncounted_samples])
        proposals, samples = self._calls(group).all_reduce(own).tolist()
        self.samples, self._uncounted_samples = self.samples + samples, 0
        if not proposals:
            return
        decided: dict[str, Any] = {}
        for theirs in group.all_gather_object(self._proposals):
            decided = theirs | decided
        self._proposals = {}
        self.batch_size = decided.get("batch_size", self.batch_size)
        self.stopped |= "stop" in decided
        if "strategy" in decided:
            group.set_strategy(decided["strategy"])
        if "size" in decided and group.rank() == 0:
            try:
                elastic.propose_size(decided["size"])
            except ValueError as error:  # Hosts come and go, which must not end the training.
                logger.warning("A policy's proposal was refused. %s", error)
