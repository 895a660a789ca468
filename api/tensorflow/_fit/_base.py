"""The base classes of KungFu's callbacks."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import keras

from kungfu import Group
from kungfu._core import join_world
from kungfu.tensorflow._host_calls._any_backend import wait_for_jax
from kungfu.tensorflow._host_calls._errors import original_errors


class KungFuCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """A callback whose attributes tell the wrapped `fit` what it is for."""

    averages_logs = False
    # The group whose weights it needs to stay equal, which a plain optimizer would not keep so.
    equal_weights_in: Callable[[], Group] | None = None

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        # Kept, because under JAX each use of `self.model` writes back all variables.
        self.steps_per_execution = self.model.steps_per_execution

    def on_train_begin(self, logs: Any = None) -> None:
        """Makes each step wait for JAX, so that the error of one comes before any commit."""
        step = self.model.train_function
        if step is None or hasattr(step, "keeps_errors"):
            return

        @wraps(step)
        def guarded(*args: Any) -> Any:
            with original_errors():
                try:
                    return step(*args)
                finally:
                    wait_for_jax()

        guarded.keeps_errors = True  # type: ignore[attr-defined]
        self.model.train_function = guarded

    def retrace_step(self) -> None:
        """Has Keras trace the training step anew."""
        self.model.make_train_function(force=True)
        KungFuCallback.on_train_begin(self)


class StateCallback(KungFuCallback):
    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state


class CommittingCallback(StateCallback):
    """Commits a State. `fit` runs it last, so that a commit holds what the others have done."""

    equal_weights_in = staticmethod(join_world)

    def commit(self) -> None:
        # A resize would start `fit` again, and undo a decision to stop. Asking for the model also
        # makes JAX write back its variables.
        if not self.model.stop_training:
            self.state.commit()
