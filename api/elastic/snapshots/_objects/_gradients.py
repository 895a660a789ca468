"""Refuses a step that uses gradients from before a commit, which a change of membership drops.

A commit cannot tell such gradients from those that are never used, as a GAN leaves in its critic.
So it marks them, and they are an error only if they reach a step without having been cleared.
"""

import sys
import weakref
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from kungfu._frameworks._torch_optimizers import parameters_of, reducers
from kungfu.elastic.snapshots._objects._modules import is_torch

_MISTAKE = (
    "This step uses gradients from before the last state.commit(). They are no part of the State, "
    "so a crash or a resize would drop them while their samples count as done. When accumulating, "
    "commit only after the optimizer's step."
)


@dataclass
class _Gradient:
    """What has happened to one parameter's. Each version is the parameter's at that time."""

    version_at_backward: int | None = None  # None once a step has used it
    version_at_commit: int | None = None  # if it was unused at the last commit
    hook: Any = None  # until it is seen to have been cleared
    was_cleared: bool = False


_gradients: dict[int, _Gradient] = {}  # by the parameter's id
_has_optimizer = False


def note_commit(thing: Any) -> None:
    for parameter, gradient in _watch(thing):
        _check_update_by_hand(parameter, gradient)
        is_unused = gradient.version_at_backward == parameter._version and _is_set(parameter)
        _mark(parameter, gradient, is_unused)


def roll_back(thing: Any) -> None:
    if thing in reducers:
        reducers[thing].reset()


def drop(thing: Any) -> None:
    """Every rank goes on with zeros, as a new one does."""
    roll_back(thing)
    torch = sys.modules["torch"]
    for parameter in _parameters(thing):
        if parameter.grad is not None:
            parameter.grad = torch.zeros_like(parameter.grad)
    for parameter, gradient in _watch(thing):
        gradient.version_at_backward = None
        if gradient.version_at_commit is not None:
            # Not zero, so that it still shows whether the script clears it.
            parameter.grad = torch.full_like(parameter, torch.finfo(parameter.dtype).tiny)
            _mark(parameter, gradient, True)


def _parameters(thing: Any) -> list[Any]:
    if is_torch(thing, "nn", "Module"):
        return list(thing.parameters())
    return parameters_of(thing)


def _watch(thing: Any) -> list[tuple[Any, _Gradient]]:
    _watch_steps()
    parameters = [p for p in _parameters(thing) if p.requires_grad and p.is_leaf]
    for parameter in parameters:
        if id(parameter) not in _gradients:
            _gradients[id(parameter)] = _Gradient()
            weakref.finalize(parameter, _gradients.pop, id(parameter))
            parameter.register_post_accumulate_grad_hook(_after_backward)
    return [(parameter, _gradients[id(parameter)]) for parameter in parameters]


@cache
def _watch_steps() -> None:
    """Those of every optimizer, since one with no state need not be in the State."""
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(_after_step)


def _is_set(parameter: Any) -> bool:
    return parameter.grad is not None and bool(parameter.grad.any())


def _mark(parameter: Any, gradient: _Gradient, is_unused: bool) -> None:
    gradient.version_at_commit = parameter._version if is_unused else None
    gradient.was_cleared = False
    _unhook(gradient)
    if is_unused:
        gradient.hook = parameter.register_hook(partial(_before_backward, weakref.ref(parameter)))


def _unhook(gradient: _Gradient) -> None:
    if gradient.hook is not None:
        gradient.hook.remove()
        gradient.hook = None


def _before_backward(reference: weakref.ref[Any], _: Any) -> None:
    parameter = reference()
    gradient = _gradients[id(parameter)]
    _check_update_by_hand(parameter, gradient)
    if not _is_set(parameter):
        gradient.was_cleared = True
        _unhook(gradient)


def _after_backward(parameter: Any) -> None:
    _gradients[id(parameter)].version_at_backward = parameter._version


def _after_step(optimizer: Any, *_: Any) -> None:
    global _has_optimizer
    _has_optimizer, is_stale, was_cleared = True, False, False
    for parameter in _parameters(optimizer):
        if (gradient := _gradients.get(id(parameter))) is not None:
            is_stale = is_stale or (gradient.hook is not None and _is_set(parameter))
            # One stands for all, since the others may have come from other ranks.
            was_cleared |= gradient.was_cleared
            gradient.version_at_backward, gradient.was_cleared = None, False
            _unhook(gradient)
    if is_stale and not was_cleared:
        raise ValueError(_MISTAKE)


def _check_update_by_hand(parameter: Any, gradient: _Gradient) -> None:
    if gradient.hook and not _has_optimizer and gradient.version_at_commit != parameter._version:
        _mark(parameter, gradient, False)
        raise ValueError(_MISTAKE)
