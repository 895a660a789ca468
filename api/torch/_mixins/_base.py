"""What every distributed optimizer adds to the user's own, which is changed in place."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch

from kungfu._frameworks._torch_optimizers import check_optimizer, check_parameters, parameters_of
from kungfu._frameworks._torch_private import ScalerHook, check_scaler_hook
from kungfu.torch._checks._gradient_changes import GradientWatches


class OptimizerMixin(ScalerHook):
    """The base of the mixins, which `wrap` puts before an optimizer's own class."""

    check_replicas = True  # False lets the ranks' weights and options differ.
    # Whether one rank's copy is as good as another's, for `join` and an elastic State.
    has_shared_weights = has_shared_state = True
    param_groups: list[Any]
    _plain_class: type
    _watches: GradientWatches
    _take_step: Callable[..., Any]  # gets the plain optimizer's `step`, then its arguments

    def step(self, *args: Any, **options: Any) -> Any:
        return self._run_step(super().step, *args, **options)  # type: ignore[misc]

    # Or torch would run the user's hooks around this `step` as well as the plain one.
    vars(step)["hooked"] = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)  # type: ignore[misc]
        self._watch_parameters()

    @contextmanager
    def own_gradients(self) -> Iterator[None]:
        """Inside, a rank may change its own gradients before they are combined."""
        watches = self._watches
        before, watches.allows_changes = watches.allows_changes, True
        try:
            yield
        finally:
            watches.allows_changes = before
            watches.end()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is of the plain optimizer."""
        return object.__new__, (self._plain_class,), self.__getstate__()

    def _watch_parameters(self) -> None:
        check_parameters(self)
        if self._is_synchronous:
            self._watches.watch_all(parameters_of(self))

    @property
    def _is_synchronous(self) -> bool:
        """Whether the ranks together are to take the steps that one process would."""
        raise NotImplementedError

    def _run_step(self, step: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        try:
            return self._take_step(step, *args, **options)
        except BaseException:
            # GradScaler removes these only after a step that returns. They would spoil the next.
            for name in ("found_inf", "grad_scale"):
                vars(self).pop(name, None)
            raise

    def _unscale(self) -> bool:
        """Does what a GradScaler has left to `step`. Returns whether the gradients overflowed."""
        if "found_inf" not in (state := vars(self)):
            return False
        has_overflowed, scale = bool(state["found_inf"]), state.get("grad_scale")
        state.update(found_inf=None, grad_scale=None)
        if scale is not None:
            with torch.no_grad():
                for grad in (p.grad for p in parameters_of(self) if p.grad is not None):
                    grad.div_(scale.to(grad.device))
        return has_overflowed


def check_wrappable(optimizer: Any) -> None:
    check_optimizer(optimizer)
    if isinstance(optimizer, OptimizerMixin):
        raise ValueError("this optimizer is distributed already. Wrap it only once.")
    check_parameters(optimizer)
    check_scaler_hook()


def wrap(optimizer: Any, mixin: type, watches: GradientWatches) -> None:
    """Adds the mixin in place, so that the optimizer's state, hooks and schedulers stay on."""
    plain: type = type(optimizer)
    optimizer.__class__, optimizer._watches = _subclass(mixin, plain), watches
    optimizer._watch_parameters()
    # A scheduler has put a step on the instance, which goes straight to the plain class.
    if (patched := vars(optimizer).get("step")) is not None:
        owner = weakref.proxy(optimizer)
        optimizer.step = wraps(patched)(lambda *a, **k: owner._run_step(patched, *a, **k))


@cache
def _subclass(mixin: type, plain: type) -> type:
    # torch.compile cannot trace these. Not decorators, which would make importing this slow.
    names = "_run_step", "synchronize", "zero_grad"
    methods = {name: torch.compiler.disable(getattr(mixin, name)) for name in names}
    return type(plain.__name__, (mixin, plain), {"_plain_class": plain, **methods})
