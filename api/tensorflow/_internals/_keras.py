"""Keras's private attributes, and the wrapping of functions for which it offers no hook."""

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, wraps
from typing import Any
from weakref import WeakValueDictionary

import keras

from kungfu._frameworks._probe import require_names

_NAMES = {
    "keras:Layer": ["_flatten_layers", "_trainable_variables"],
    "keras:Model": ["_compile_config"],
    "keras:Optimizer": ["_iterations", "_learning_rate", "_trainable_variables"],
    "keras:layers.BatchNormalization": ["_moments", "_reduction_axes"],
    "keras:losses.MeanSquaredError": ["_fn_kwargs"],
    "keras:optimizers.RMSprop": ["_accumulated_gradients", "_get_variable_index", "_momentums"],
}
_VERSION = tuple(map(int, keras.__version__.split(".")[:2]))
if keras.backend.backend() == "torch" and _VERSION >= (3, 16):
    _NAMES["keras:Model"].append("ddp_model")
require_names(keras, "3.16", _NAMES)

_clipped: WeakValueDictionary[int, Any] = WeakValueDictionary()


def all_layers(model: Any) -> list[Any]:
    """The model itself, and the layers in it at any depth. Each comes before those within it."""
    return list(model._flatten_layers())


def frozen_variables(model: Any) -> list[Any]:
    """Those that were made trainable and then frozen, unlike a batch normalization's statistics."""
    return [v for layer in all_layers(model) for v in layer._trainable_variables if not v.trainable]


def compile_arguments(model: Any) -> dict[str, Any]:
    """Those of the last `compile`, if any."""
    if not getattr(model, "compiled", False):
        return {}
    return dict(model._compile_config.config, optimizer=model.optimizer)


def loss_options(loss: Any) -> dict[str, Any]:
    return dict(vars(loss).get("_fn_kwargs", {}))


def trained_variables(optimizer: Any) -> list[Any]:
    """Those that it was built for."""
    return list(optimizer._trainable_variables)


def pass_counter(optimizer: Any) -> Any:
    """The variable that counts calls of `apply`. `iterations` leaves out those that accumulate."""
    return optimizer._iterations


def accumulated_gradient(optimizer: Any, variable: Any) -> Any:
    return optimizer._accumulated_gradients[optimizer._get_variable_index(variable)]


def slots_of(optimizer: Any, is_chosen: Callable[[Any], bool]) -> list[Any]:
    """Its state for the chosen variables, which Keras keeps in lists that are in their order."""
    trained = trained_variables(optimizer)
    lists = [
        value
        for name, value in vars(optimizer).items()
        if isinstance(value, list) and len(value) == len(trained) and name != "_variables"
    ]
    return [slots[i] for i, x in enumerate(trained) if is_chosen(x) for slots in lists]


def rate_schedule(optimizer: Any) -> Any:
    """None if the learning rate is a number."""
    rate = optimizer._learning_rate
    return None if isinstance(rate, keras.Variable) else rate


def velocities(optimizer: Any) -> list[Any]:
    """Those of the two optimizers that multiply the learning rate into them."""
    if not isinstance(optimizer, keras.optimizers.SGD | keras.optimizers.RMSprop):
        return []
    slots = getattr(optimizer, "momentums", getattr(optimizer, "_momentums", ()))
    return [x for x in slots if x is not None]


class BatchNormalizationBase(keras.layers.BatchNormalization):  # type: ignore[misc]
    """A subclass's `moments(inputs, mask, axes)` gives the mean and the variance."""

    def _moments(self, inputs: Any, mask: Any) -> Any:
        return self.moments(inputs, mask, self._reduction_axes)


def ranks_under_ddp() -> int:
    """How many ranks Keras's own DistributedDataParallel spans, in the running step.

    An optimizer is not told its model, and a script may call `train_step` itself. So only the stack
    shows what Keras has done to the model.
    """
    dist = sys.modules.get("torch.distributed") if keras.backend.backend() == "torch" else None
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return 1
    frame = inspect.currentframe()
    while frame is not None:
        model = frame.f_locals.get("self")
        if isinstance(model, keras.Model) and getattr(model, "ddp_model", None) is not None:
            return int(model.ddp_model.process_group.size())
        frame = frame.f_back
    return 1


def wrap_fit(wrapper: Callable[..., Any]) -> None:
    """Makes `model.fit` call `wrapper(plain_fit, bound_arguments)`."""
    signature = inspect.signature(keras.Model.fit)
    _wrap(keras.Model, "fit", lambda fit, /, *a, **k: wrapper(fit, signature.bind(*a, **k)))


@cache
def watch_loss_scaling(callback: Callable[[Any], None]) -> None:
    """Shows `callback` each new LossScaleOptimizer, such as the one that `model.compile` adds."""

    def construct(plain: Any, optimizer: Any, /, *args: Any, **options: Any) -> None:
        plain(optimizer, *args, **options)
        callback(optimizer)

    _wrap(keras.optimizers.LossScaleOptimizer, "__init__", construct)


@cache
def watch_clipping() -> None:
    """Notes the tensors that a script clips from now on. A tensor does not say where it is from."""
    _wrap(keras.ops, "clip", _note_results)
    if keras.backend.backend() == "tensorflow":
        for name in ("clip_by_global_norm", "clip_by_norm", "clip_by_value"):
            _wrap(sys.modules["tensorflow"], name, _note_results)
    elif keras.backend.backend() == "torch":
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            _wrap(sys.modules["torch"].nn.utils, name, _note_gradients)


def any_clipped(tensors: Iterable[Any]) -> bool:
    return bool(_clipped) and any(id(x) in _clipped for x in tensors)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original function, then the caller's arguments."""

    @wraps(plain := getattr(owner, name))
    def wrapped(*args: Any, **options: Any) -> Any:
        return wrapper(plain, *args, **options)

    setattr(owner, name, wrapped)


def _note_results(clip: Any, /, *args: Any, **options: Any) -> Any:
    result = clip(*args, **options)
    _note_clipped(result[0] if isinstance(result, tuple) else [result])
    return result


def _note_gradients(clip: Any, /, parameters: Any, *args: Any, **options: Any) -> Any:
    parameters = [parameters] if keras.ops.is_tensor(parameters) else list(parameters)
    _note_clipped(parameter.grad for parameter in parameters)
    return clip(parameters, *args, **options)


def _note_clipped(tensors: Iterable[Any]) -> None:
    for x in tensors:
        with suppress(TypeError):  # None and plain numbers have no weak references.
            _clipped[id(x)] = x
