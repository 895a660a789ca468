"""Makes `model.fit` decide alike on all ranks, whichever callbacks it has and in whatever order.

Nothing tells an optimizer about callbacks, so `keras.Model.fit` is wrapped. It is left as it is for
a model with neither a distributed optimizer nor one of KungFu's callbacks.
"""

import inspect
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from numbers import Real
from typing import Any

import keras
import numpy as np

from kungfu import Group, MismatchError
from kungfu._core import join_world
from kungfu._core.membership import own_worker
from kungfu.tensorflow._checks._drift import check_weights
from kungfu.tensorflow._host_calls import _any_backend as _host
from kungfu.tensorflow._host_calls._errors import original_errors
from kungfu.tensorflow._model_state._callback_states import CallbackStates, monitoring
from kungfu.tensorflow._model_state._saving import register_kinds
from kungfu.tensorflow._updates._rule import rules_of

_NOT_DISTRIBUTED = (
    "The model's optimizer is a plain one, so each rank has trained alone. Wrap it, as in "
    "SynchronousSGDOptimizer(model.optimizer), also after load_model or another compile."
)


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """The base of KungFu's callbacks, whose attributes tell `fit` what they are for."""

    _commits = _averages_logs = False
    # Where a plain optimizer would undo this callback's work.
    _equal_weights_in: Callable[[], Group] | None = None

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
                    _host.settle()

        guarded.keeps_errors = True  # type: ignore[attr-defined]
        self.model.train_function = guarded

    def make_step(self) -> None:
        """Has Keras trace the training step anew."""
        self.model.make_train_function(force=True)
        Callback.on_train_begin(self)

    def read_back(self) -> None:
        """JAX trains on copies of the variables, which asking for the model writes back."""
        _ = self.model


@cache
def hook_keras() -> None:
    register_kinds()
    fit = keras.Model.fit
    signature = inspect.signature(fit)

    @wraps(fit)
    def fit_together(model: Any, /, *args: Any, **options: Any) -> Any:
        call = signature.bind(model, *args, **options)
        given = [x for x in keras.tree.flatten(call.arguments.get("callbacks")) if x is not None]
        if not rules_of(model) and not any(isinstance(x, Callback) for x in given):
            return fit(model, *args, **options)
        if not any(isinstance(x, keras.callbacks.CallbackList) for x in given):
            call.arguments["callbacks"] = _arranged(model, given)
        with original_errors():
            return fit(*call.args, **call.kwargs)

    keras.Model.fit = fit_together


def _arranged(model: Any, given: list[Any]) -> list[Any]:
    first = _First(model, given)
    arranged = [first]
    for callback in given:
        if callback in first.monitoring.values():
            average = partial(first.average_late, callback)
            arranged.append(keras.callbacks.LambdaCallback(on_epoch_end=average))
        arranged.append(callback)
    return sorted([*arranged, _Last(first)], key=lambda x: getattr(x, "_commits", False))


class _First(keras.callbacks.Callback):  # type: ignore[misc]
    """Gives the callbacks that monitor a metric its mean, and their state of the last commit.

    It also compares the weights, after the first epoch and at the end.
    """

    epochs = 0
    have_same_callbacks = all_have_a_state = False

    def __init__(self, model: Any, given: list[Any]) -> None:
        super().__init__()
        self.ours = [x for x in given if isinstance(x, Callback)]
        self.monitoring = monitoring(given)
        # With `kungfu.python.resize`, a rank joins in the middle of the others' epoch.
        self.shares_epochs = (worker := own_worker()) is None or bool(worker.phase % 2)
        self._late: list[Any] = []
        self._names = [type(x).__name__ for x in given]
        self.states: CallbackStates = vars(model).get("_kungfu_callbacks") or CallbackStates()

    def synchronous_parts(self) -> list[tuple[Callable[[], Group], list[Any], Any]]:
        """Each has a group, the variables that it trains, and an optimizer unless it is a tape."""
        _host.settle()
        model = self._model
        pairs = [(rule, x) for rule, x in rules_of(model) if rule.is_synchronous]
        parts = [(rule.group, x._trainable_variables, x) for rule, x in pairs]
        if _has_own_step(model):
            replicas = [getattr(v._value, "_kungfu_replica", None) for v in model.trainable_weights]
            parts += [(x.tape[0], x.tape[1], None) for x in replicas if x]
        return [part for part in parts if self.shares_epochs and part[0]()]

    def group(self) -> Group | None:
        """The ranks that end each epoch together, if there are several."""
        groups = [join_world() for x in self.ours if x._averages_logs]
        groups += [group() for group, _, _ in self.synchronous_parts()]
        return next((group for group in groups if group and group.size() > 1), None)

    def has_trained(self) -> bool:
        # Horovod's elastic scripts fit one step to build the optimizer, before they synchronize.
        return self.epochs > 0 and (self.params["epochs"], self.params["steps"]) != (1, 1)

    def check(self) -> None:
        # Other weights, such as a batch normalization's statistics, are each rank's own.
        layers = self.model._flatten_layers()
        frozen = [v for layer in layers for v in layer._trainable_variables if not v.trainable]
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
        own = monitors, self._names, "_kungfu_callbacks" in vars(self._model)
        try:
            everyones, names, have_a_state = zip(*group.all_gather_object(own), strict=True)
        except MismatchError as error:
            raise MismatchError(
                f"Rank {group.rank()} has ended epoch {epoch + 1}, and another has not. Give every "
                f"rank the same number of batches, and stop all at the same step.\n{error}"
            ) from None
        self.have_same_callbacks = all(theirs == self._names for theirs in names)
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
            rule.average_sums(optimizer)

    def average_late(self, callback: Any, epoch: int, logs: Any) -> None:
        """For a metric that another callback adds, if every rank has `callback`."""
        if callback in self._late and (group := self.group()):
            average_logs(group, logs, [callback.monitor])

    def on_train_end(self, logs: Any = None) -> None:
        self.states.end_fit(self.monitoring)
        self.check()


class _Last(keras.callbacks.Callback):  # type: ignore[misc]
    """Looks at what the other callbacks have done."""

    def __init__(self, first: _First) -> None:
        super().__init__()
        self._first = first

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        group = self._first.group() if self._first.all_have_a_state else None
        self._first.states.end_epoch(group, is_last=epoch + 1 >= self.params["epochs"])
        if self._first.epochs == 1:
            self._check_plain()

    def on_train_end(self, logs: Any = None) -> None:
        # A callback that only rank 0 has may load the best weights, to export them.
        if self._first.have_same_callbacks:
            self._first.check()
        self._check_plain()

    def _check_plain(self) -> None:
        first, model = self._first, self.model
        # A step of the script's own may combine the gradients in any way.
        is_plain = not rules_of(model) and not _has_own_step(model)
        if is_plain and first.shares_epochs and first.has_trained():
            for group in filter(None, (x._equal_weights_in for x in first.ours)):
                if group():
                    check_weights(group, model.trainable_weights, advice=_NOT_DISTRIBUTED)


def _has_own_step(model: Any) -> bool:
    return type(model).train_step is not keras.Model.train_step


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
    array = keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)
    return None if array.dtype.kind in "OSU" else array.astype("float64")
