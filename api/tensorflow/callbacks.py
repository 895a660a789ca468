"""Callbacks for `model.fit`, on every back end of Keras."""

import warnings
from collections.abc import Callable
from typing import Any

from kungfu import Group
from kungfu._core import join_world
from kungfu.policies import PolicyRunner
from kungfu.tensorflow._fit._base import KungFuCallback
from kungfu.tensorflow._fit._coordination import average_logs, hook_keras
from kungfu.tensorflow._fit._learning_rate import (
    LearningRateScheduleCallback,
    LearningRateWarmupCallback,
)
from kungfu.tensorflow._host_calls._any_backend import wait_for_jax
from kungfu.tensorflow._model_state._broadcast import broadcast_model
from kungfu.tensorflow._updates._rule import rules_of

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
    "PolicyCallback",
]


hook_keras()


class BroadcastGlobalVariablesCallback(KungFuCallback):
    """Gives every rank the weights and optimizer state of rank 0, as `fit` begins.

    A model that makes its weights in the first step is broadcast after that step.
    """

    def __init__(self, with_keras: bool = False) -> None:
        super().__init__()
        self._root = 0
        self.equal_weights_in: Callable[[], Group] = join_world
        self._sent: int | None = None
        self._is_first_step = False

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._is_first_step, self._sent = True, None
        for rule, _ in () if self.model.built else rules_of(self.model):
            rule.checks.expect_broadcast_after(self.model.steps_per_execution)
        if self.equal_weights_in().consensus(str(len(self.model.weights))):
            self._broadcast()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._is_first_step:
            self._is_first_step = False
            if len(self.model.weights) != self._sent:
                self._broadcast()

    def _is_local(self, variable: Any) -> bool:
        return False

    def _broadcast(self) -> None:
        self._sent = len(self.model.weights)
        broadcast_model(self.model, self._root, self.equal_weights_in, self._is_local)
        if self.model.train_function is None:
            self.retrace_step()


class MetricAverageCallback(KungFuCallback):
    """Replaces each epoch's metrics with their means over the ranks that have them."""

    averages_logs = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        wait_for_jax()
        average_logs(join_world(), logs, logs or ())


class PolicyCallback(KungFuCallback):
    """Calls the runner's hooks, and ends `fit` when a policy proposes to stop.

    `fit` cannot change its batches, so `runner.batch_size` takes a new value as `fit` returns.
    """

    def __init__(self, runner: PolicyRunner) -> None:
        super().__init__()
        if not isinstance(runner, PolicyRunner):
            raise TypeError(f"expected a kungfu.policies.PolicyRunner, not {runner!r}")
        self._runner = runner
        self._batch_size = self._next_batch_size = runner.batch_size
        self._steps_done = 0

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._runner.prepare()
        self._batch_size = self._next_batch_size = self._runner.batch_size
        self._run(self._runner.before_train)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._next_batch_size != self._batch_size and self._steps_done:
            warnings.warn(
                "A policy has chosen a new batch size, which this call of fit cannot take. "
                "Call fit once for each epoch, with batch_size=runner.batch_size.",
                stacklevel=1,
            )
        self._steps_done = 0
        self._run(self._runner.before_epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._run(self._runner.before_step)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # With steps_per_execution, Keras may count past the end of the epoch.
        done = min(batch + 1, self.params.get("steps") or batch + 1)
        samples, self._steps_done = (done - self._steps_done) * self._batch_size, done
        self._run(lambda: self._runner.after_step(samples))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._run(self._runner.after_epoch)

    def on_train_end(self, logs: Any = None) -> None:
        self._run(self._runner.after_train)
        self._runner.batch_size, self._steps_done = self._next_batch_size, 0

    def _run(self, hook: Callable[[], None]) -> None:
        runner, model = self._runner, self.model  # Asking for it writes back JAX's variables.
        hook()
        if runner.batch_size != self._batch_size:
            self._next_batch_size, runner.batch_size = runner.batch_size, self._batch_size
        if runner.stopped:
            model.stop_training = True
