"""What every distributed optimizer adds to the user's own, which is changed in place."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch

from kungfu._frameworks._torch_optimizers import parameters_of
from kungfu._frameworks._torch_tensors import refuse_subclass
from kungfu.torch._checks._gradient_changes import GradientWatches


class Wrapped:
    check_replicas = True  # False lets the ranks' weights and options differ.
    param_groups: list[Any]
    _plain_class: type
    _watches: GradientWatches

    def step(self, *args: Any, **options: Any) -> Any:
        return self._step_together(super().step, *args, **options)  # type: ignore[misc]

    # Otherwise torch wraps this too, and runs the user's step hooks twice.
    step.hooked = True  # type: ignore[attr-defined]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)  # type: ignore[misc]
        self._adopt_parameters()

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

    def _adopt_parameters(self) -> None:
        check_parameters(self)
        if self._is_one_process:
            self._watches.cover(parameters_of(self))

    @property
    def _is_one_process(self) -> bool:
        """Whether the ranks together are to take the steps that one process would."""
        raise NotImplementedError

    def _step_together(self, step: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        raise NotImplementedError


def check_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r}")
    if isinstance(optimizer, Wrapped):
        raise ValueError("this optimizer is distributed already. Wrap it only once.")
    check_parameters(optimizer)


def check_parameters(optimizer: Any) -> None:
    for index, parameter in enumerate(parameters_of(optimizer)):
        if not torch.nn.parameter.is_lazy(parameter):
            refuse_subclass(parameter, f"the optimizer's parameter {index}")


def wrap(optimizer: Any, mixin: type) -> None:
    """In place, so that the optimizer's state, hooks and schedulers stay attached."""
    plain: type = type(optimizer)
    optimizer.__class__ = _subclass(mixin, plain)
    optimizer._adopt_parameters()
    # A scheduler has put a step on the instance, which goes straight to the plain class.
    if (patched := vars(optimizer).get("step")) is not None:
        owner = weakref.proxy(optimizer)
        optimizer.step = wraps(patched)(lambda *a, **k: owner._step_together(patched, *a, **k))


@cache
def _subclass(mixin: type, plain: type) -> type:
    # torch.compile cannot trace these. Not decorators, which would make importing this slow.
    names = "_step_together", "synchronize", "zero_grad"
    methods = {name: torch.compiler.disable(getattr(mixin, name)) for name in names}
    return type(plain.__name__, (mixin, plain), {"_plain_class": plain, **methods})


def check_names(named_parameters: Iterable[Any] | None) -> dict[Any, str]:
    if isinstance(named_parameters, Mapping):
        named_parameters = named_parameters.items()
    names: dict[Any, str] = {}
    for entry in () if named_parameters is None else named_parameters:
        if not (isinstance(entry, tuple) and len(entry) == 2 and torch.is_tensor(entry[1])):
            raise ValueError(
                "named_parameters must hold (name, parameter) pairs, as model.named_parameters() "
                f"does, but holds a {type(entry).__name__}"
            )
        names.setdefault(entry[1], str(entry[0]))
    return names
