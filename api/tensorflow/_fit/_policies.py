"""Runs `kungfu.policies` from `model.fit`."""

import warnings
from collections.abc import Callable
from typing import Any

from kungfu.policies import PolicyRunner
from kungfu.tensorflow._fit._base import KungFuCallback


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
        runner = self._runner
        self.sync_variables()
        hook()
        if runner.batch_size != self._batch_size:
            self._next_batch_size, runner.batch_size = runner.batch_size, self._batch_size
        if runner.stopped:
            self.model.stop_training = True
