"""Makes `model.fit` decide alike on all ranks, whichever callbacks it has and in whatever order.

Nothing tells an optimizer about callbacks, so `keras.Model.fit` is wrapped. It is left as it is for
a model with neither a distributed optimizer nor one of KungFu's callbacks.
"""

import inspect
from collections.abc import Callable, Iterable
from functools import cache, partial
from numbers import Real
from typing import Any

import keras
import numpy as np
from keras.callbacks import LambdaCallback

from kungfu import Group, MismatchError
from kungfu._core import join_world
from kungfu._core.membership import current_worker
from kungfu.tensorflow._checks import check_weights
from kungfu.tensorflow._fit._base import CommittingCallback, KungFuCallback
from kungfu.tensorflow._host_calls._any_backend import wait_for_jax
from kungfu.tensorflow._host_calls._errors import original_errors
from kungfu.tensorflow._internals._keras import frozen_variables, trained_variables, wrap_fit
from kungfu.tensorflow._model_state._callback_states import CallbackStates, monitoring_callbacks
from kungfu.tensorflow._model_state._saving import register_adapters
from kungfu.tensorflow._models import has_own_step
from kungfu.tensorflow._tensors import to_numpy
from kungfu.tensorflow._updates._rule import rules_of

_NOT_DISTRIBUTED = (
    "The model's optimizer is a plain one, so each rank has trained alone. Wrap it, as in "
    "SynchronousSGDOptimizer(model.optimizer), also after load_model or another compile."
)


@cache
def hook_keras() -> None:
    """Wraps `fit`, and lets a `State` keep Keras's objects."""
    register_adapters()
    wrap_fit(_fit_together)


def _fit_together(fit: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    model = call.args[0]
    given = [x for x in keras.tree.flatten(call.arguments.get("callbacks")) if x is not None]
    if not rules_of(model) and not any(isinstance(x, KungFuCallback) for x in given):
        return fit(*call.args, **call.kwargs)
    if not any(isinstance(x, keras.callbacks.CallbackList) for x in given):
        call.arguments["callbacks"] = _Coordinator(model, given).arrange()
    with original_errors():
        return fit(*call.args, **call.kwargs)


class _Coordinator(keras.callbacks.Callback):  # type: ignore[misc]
    """Runs around the script's callbacks, and prepares those that monitor a metric.

    They get the metric's mean, and their state of the last commit. It also compares the weights,
    after the first epoch and at the end.
    """

    epochs = 0
    have_same_callbacks = all_have_a_state = False

    def __init__(self, model: Any, given: list[Any]) -> None:
        super().__init__()
        self._fitted = model  # Under JAX, each use of `self.model` writes back all variables.
        self._given = given
        self.ours = [x for x in given if isinstance(x, KungFuCallback)]
        self.monitoring = monitoring_callbacks(given)
        # With `kungfu.python.resize`, a rank joins in the middle of the others' epoch.
        self.shares_epochs = (worker := current_worker()) is None or worker.is_in_run
        self._late: list[Any] = []
        self.states: CallbackStates = vars(model).get("_kungfu_callbacks") or CallbackStates()

    def arrange(self) -> list[Any]:
        """The callbacks for `fit`: this one, the script's, our checks, then those that commit."""
        arranged = [self]
        for callback in self._given:
            if callback in self.monitoring.values():
                arranged.append(LambdaCallback(on_epoch_end=partial(self.average_late, callback)))
            arranged.append(callback)
        arranged.append(LambdaCallback(on_epoch_end=self.after_epoch, on_train_end=self.after_fit))
        return sorted(arranged, key=lambda x: isinstance(x, CommittingCallback))

    def synchronous_parts(self) -> list[tuple[Callable[[], Group], list[Any], Any]]:
        """The group, variables and optimizer of each synchronous optimizer. A tape's is None."""
        wait_for_jax()
        model = self._fitted
        pairs = [(rule, x) for rule, x in rules_of(model) if rule.is_synchronous]
        parts = [(rule.group, trained_variables(x), x) for rule, x in pairs]
        if has_own_step(model) and keras.backend.backend() == "tensorflow":
            checks = [getattr(v.value, "_kungfu_checks", None) for v in model.trainable_weights]
            parts += [(x.tape[0], x.tape[1], None) for x in checks if x]
        return [part for part in parts if self.shares_epochs and part[0]()]

    def group(self) -> Group | None:
        """The ranks that end each epoch together, if there are several."""
        groups = [join_world() for x in self.ours if x.averages_logs]
        groups += [group() for group, _, _ in self.synchronous_parts()]
        return next((group for group in groups if group and group.size() > 1), None)

    def has_trained(self) -> bool:
        # Horovod's elastic scripts fit one step to build the optimizer, before they synchronize.
        return self.epochs > 0 and (self.params["epochs"], self.params["steps"]) != (1, 1)

    def check(self) -> None:
        # Other weights, such as a batch normalization's statistics, are each rank's own.
        frozen = frozen_variables(self.model)
        for group, trained, optimizer in self.synchronous_parts() if self.has_trained() else ():
            check_weights(group, [*trained, *frozen], optimizer)

    def on_train_begin(self, logs: Any = None) -> None:
        self.states.begin_fit(self.monitoring)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.states.begin_epoch(self.monitoring)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._late, self.epochs = [], self.epochs + 1
        if (group := self.group()) is None:
            return
        monitors = {key: x.monitor for key, x in self.monitoring.items()}
        own_names = [type(x).__name__ for x in self._given]
        own = monitors, own_names, "_kungfu_callbacks" in vars(self._fitted)
        try:
            everyones, names, have_a_state = zip(*group.all_gather_object(own), strict=True)
        except MismatchError as error:
            raise MismatchError(
                f"Rank {group.rank()} has ended epoch {epoch + 1}, and another has not. Give every "
                f"rank the same number of batches, and stop all at the same step.\n{error}"
            ) from None
        self.have_same_callbacks = all(theirs == own_names for theirs in names)
        self.all_have_a_state = all(have_a_state)
        if self.epochs == 1:
            self.check()
        if any(everyones):
            found = average_logs(group, logs, {x for theirs in everyones for x in theirs.values()})
            self._late = [
                callback
                for key, callback in self.monitoring.items()
                if callback.monitor not in found and all(key in theirs for theirs in everyones)
            ]
        # So that a model that is saved now holds every rank's passes.
        for rule, optimizer in rules_of(self.model):
            rule.average_accumulated(optimizer)

    def average_late(self, callback: Any, epoch: int, logs: Any) -> None:
        """Averages a metric that an earlier callback adds, if every rank has `callback`."""
        if callback in self._late and (group := self.group()):
            average_logs(group, logs, [callback.monitor])

    def on_train_end(self, logs: Any = None) -> None:
        self.states.end_fit(self.monitoring)
        self.check()

    def after_epoch(self, epoch: int, logs: Any = None) -> None:
        group = self.group() if self.all_have_a_state else None
        self.states.end_epoch(group, is_last=epoch + 1 >= self.params["epochs"])
        if self.epochs == 1:
            self.check_plain_optimizer()

    def after_fit(self, logs: Any = None) -> None:
        # A callback that only rank 0 has may load the best weights, to export them.
        if self.have_same_callbacks:
            self.check()
        self.check_plain_optimizer()

    def check_plain_optimizer(self) -> None:
        model = self.model
        # A step of the script's own may combine the gradients in any way.
        is_plain = not rules_of(model) and not has_own_step(model)
        if is_plain and self.shares_epochs and self.has_trained():
            for group in (x.equal_weights_in for x in self.ours):
                if group and group():
                    check_weights(group, model.trainable_weights, advice=_NOT_DISTRIBUTED)


def average_logs(group: Group, logs: Any, keys: Iterable[str]) -> list[str]:
    """Replaces each number with its mean over the ranks that have it. Gives the keys found."""
    own = {key: _as_numbers((logs or {}).get(key)) for key in keys}
    everyone = group.all_gather_object({k: x for k, x in own.items() if x is not None})
    found = list(dict.fromkeys(key for theirs in everyone for key in theirs))
    for key in found:
        mean = np.mean([theirs[key] for theirs in everyone if key in theirs], axis=0)
        if logs is not None:
            logs[key] = mean if mean.ndim else float(mean)
    return found


def _as_numbers(value: Any) -> Any:
    if not (isinstance(value, Real | np.ndarray) or keras.ops.is_tensor(value)):
        return None
    array = np.asarray(to_numpy(value))
    return None if array.dtype.kind in "OSU" else array.astype("float64")
