"""Puts one of `kungfu.algorithms` around an optimizer's step. Each rank's model is a replica."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import numpy as np
import torch

from kungfu.algorithms import Algorithm, SynchronousSGD
from kungfu.monitors import GradientVariance
from kungfu.torch._broadcast import broadcast_optimizer_state
from kungfu.torch._flat import FlatCopy

_STATE_KEY = "kungfu_algorithm"


class Replica:
    """What the wrapped optimizer gains."""

    algorithm: Algorithm
    param_groups: list[Any]
    _plain_class: type
    _layout: list[Any] | None = None
    _flat_gradients: FlatCopy | None = None
    # GradScaler then calls step() even after an overflow, when the peers still expect this rank.
    _step_supports_amp_scaling = True

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        return self._step_together(super().step, closure, **options)  # type: ignore[misc]

    # Otherwise torch wraps this too, and runs the user's step hooks twice.
    step.hooked = True  # type: ignore[attr-defined]

    @property
    def _weights_are_shared(self) -> bool:
        """Tells an elastic State whether a survivor's copy stands for every rank's."""
        return isinstance(self.algorithm, SynchronousSGD)

    _state_is_shared = _weights_are_shared

    def synchronize_weights(self, model: Any = None) -> None:
        """Gives all ranks the mean of their weights, and of `model`'s floating-point buffers."""
        parameters, buffers = self._trained(), _float_buffers(model)
        self.algorithm.synchronize(self._flat_weights.read(parameters))
        self._flat_weights.write(parameters)
        self._average_buffers(buffers)

    @contextmanager
    def averaged(self, model: Any = None) -> Iterator[None]:
        """As `synchronize_weights`, but each rank gets its own back afterwards. For evaluation."""
        parameters, buffers = self._trained(), _float_buffers(model)
        own = [tensor.detach().to("cpu", copy=True) for tensor in parameters + buffers]
        try:
            flat = self._flat_weights
            flat.array[:] = self.algorithm.average(flat.read(parameters))
            flat.write(parameters)
            self._average_buffers(buffers)
            yield
        finally:
            for tensor, saved in zip(parameters + buffers, own, strict=True):
                tensor.detach().copy_(saved)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = super().state_dict()  # type: ignore[misc]
        # As tensors, since torch.load refuses NumPy arrays by default.
        own = _convert(self.algorithm.state_dict(), np.ndarray, torch.from_numpy)
        return state | {_STATE_KEY: own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Also takes the state of a plain optimizer, or of one with another algorithm."""
        super().load_state_dict(state)  # type: ignore[misc]
        if (own := state.get(_STATE_KEY, {})).get("kind") == type(self.algorithm).__name__:
            self.algorithm.load_state_dict(_convert(own, torch.Tensor, lambda x: x.cpu().numpy()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is of the plain optimizer."""
        return object.__new__, (self._plain_class,), self.__getstate__()

    def _step_together(self, step: Callable[..., Any], closure: Any = None, **options: Any) -> Any:
        # GradScaler removes these after a step. Left by one that raised, they would spoil the next.
        found, scale = vars(self).pop("found_inf", None), vars(self).pop("grad_scale", None)
        algorithm, loss = self.algorithm, None
        group = algorithm.prepare()
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
            options["closure"] = _replaying(closure, loss, only_once=algorithm.needs_gradients)
        parameters = self._trained()
        has_overflowed = _unscale(parameters, found, scale)
        if algorithm.needs_same_optimizer_state:
            broadcast_optimizer_state(self, group=group)
        weights = self._flat_weights.read(parameters) if algorithm.needs_weights_before else None
        gradients = self._read_gradients(parameters) if algorithm.needs_gradients else None
        algorithm.before_step(weights, gradients)
        if weights is not None:
            self._flat_weights.write(parameters)
        if gradients is not None:
            has_overflowed = self._write_gradients(parameters, has_overflowed)
        if not has_overflowed:
            loss = step(**options)
        weights = self._flat_weights.read(parameters) if algorithm.needs_weights_after else None
        algorithm.after_step(weights)
        if weights is not None:
            self._flat_weights.write(parameters)
        if found is not None:
            self.grad_scale = self.found_inf = None
        return loss

    def _trained(self) -> list[Any]:
        trained = [p for group in self.param_groups for p in group["params"] if p.requires_grad]
        layout = [(id(p), p.dtype, p.shape) for p in trained]
        if layout != self._layout:
            if self._layout is not None:
                self.algorithm._forget()
            self._layout, self._flat_weights, self._flat_gradients = layout, FlatCopy(trained), None
            for monitor in getattr(self.algorithm, "monitors", ()):
                if isinstance(monitor, GradientVariance):
                    monitor.sizes = self._flat_weights.sizes
        return trained

    def _read_gradients(self, parameters: list[Any]) -> Any:
        if self._flat_gradients is None:
            self._flat_gradients = FlatCopy(parameters)
        return self._flat_gradients.read([parameter.grad for parameter in parameters])

    def _write_gradients(self, parameters: list[Any], has_overflowed: bool) -> bool:
        """A parameter that no rank used keeps None. Returns whether any rank overflowed."""
        flags = np.array([*(p.grad is not None for p in parameters), has_overflowed])
        *used, has_overflowed = self.algorithm.prepare().all_reduce(flags, op="max").tolist()
        for parameter, is_used in zip(parameters, used, strict=True):
            if is_used and (parameter.grad is None or parameter.grad.layout != torch.strided):
                parameter.grad = torch.empty_like(parameter)
        assert self._flat_gradients is not None
        self._flat_gradients.write([parameter.grad for parameter in parameters])
        return bool(has_overflowed)

    def _average_buffers(self, buffers: list[Any]) -> None:
        if buffers:
            flat = FlatCopy(buffers)
            self.algorithm.prepare().all_reduce(flat.read(buffers), op="avg", out=flat.array)
            flat.write(buffers)


def AlgorithmOptimizer(optimizer: Any, algorithm: Algorithm) -> Any:
    """Makes `optimizer.step()` run one of `kungfu.algorithms`, and returns `optimizer`."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r}")
    if not isinstance(algorithm, Algorithm):
        raise TypeError(f"algorithm must be an instance from kungfu.algorithms, not {algorithm!r}")
    if hasattr(optimizer, "_plain_class"):
        raise ValueError("this optimizer is distributed already. Wrap it only once.")
    # Changed in place, so that its state, hooks and schedulers stay attached.
    plain: type = type(optimizer)
    optimizer.algorithm, optimizer.__class__ = algorithm, _subclass(plain)
    if isinstance(algorithm, SynchronousSGD) and algorithm.monitors:
        optimizer.monitor = algorithm.monitors[0]
    # A scheduler has put a step on the instance, which goes straight to the plain class.
    if (patched := vars(optimizer).get("step")) is not None:
        owner = weakref.proxy(optimizer)
        optimizer.step = wraps(patched)(lambda *a, **k: owner._step_together(patched, *a, **k))
    return optimizer


@cache
def _subclass(plain: type) -> type:
    return type(plain.__name__, (Replica, plain), {"_plain_class": plain})


def _unscale(parameters: list[Any], found_inf: Any, scale: Any) -> bool:
    """Does GradScaler's part, if it is the caller. Returns whether a gradient overflowed."""
    if scale is not None:
        for gradient in (p.grad for p in parameters if p.grad is not None):
            gradient.div_(scale.to(gradient.device))
    return bool(found_inf)


def _replaying(closure: Callable[[], Any], loss: Any, *, only_once: bool) -> Callable[[], Any]:
    """The closure has run once, before the algorithm. The optimizer's first call gets that loss."""
    losses = [loss]

    def replay() -> Any:
        if not losses and only_once:
            raise ValueError(
                "This optimizer takes several gradients in one step, and only the first would be "
                "averaged. Use kungfu.torch.DistributedOptimizer."
            )
        return losses.pop() if losses else closure()

    return replay


def _float_buffers(model: Any) -> list[Any]:
    if not isinstance(model, torch.nn.Module | None):
        raise TypeError(f"model must be a torch.nn.Module or None, not {type(model).__name__}")
    # Masks of -inf and other constants come through a mean unharmed.
    return [] if model is None else [each for each in model.buffers() if each.is_floating_point()]


def _convert(state: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(state, Mapping):
        return {key: _convert(value, kind, convert) for key, value in state.items()}
    if isinstance(state, list):
        return [_convert(value, kind, convert) for value in state]
    return convert(state) if isinstance(state, kind) else state
