"""Callbacks that keep the ranks' models and logs the same."""

from collections.abc import Callable
from typing import Any

from kungfu import Group
from kungfu._core import join_world
from kungfu.tensorflow._fit._base import KungFuCallback
from kungfu.tensorflow._fit._coordination import average_logs, hook_keras
from kungfu.tensorflow._host_calls._any_backend import wait_for_jax
from kungfu.tensorflow._model_state._broadcast import broadcast_model
from kungfu.tensorflow._updates._rule import rules_of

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

    def _broadcast(self) -> None:
        self._sent = len(self.model.weights)
        broadcast_model(self.model, self._root, self.equal_weights_in)
        if self.model.train_function is None:
            self.retrace_step()


class MetricAverageCallback(KungFuCallback):
    """Replaces each epoch's metrics with their means over the ranks that have them."""

    averages_logs = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        wait_for_jax()
        average_logs(join_world(), logs, logs or ())


class CommittingCallback(KungFuCallback):
    """Commits a State. `fit` runs it last, so that a commit holds what the others have done."""

    commits = True

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state, self.equal_weights_in = state, join_world

    def commit(self) -> None:
        # A resize would start `fit` again, and undo a decision to stop. Asking for the model also
        # makes JAX write back its variables.
        if not self.model.stop_training:
            self.state.commit()
