"""Refuses a step that uses gradients from before a commit, which a change of membership drops.

A commit cannot tell such gradients from those that are never used, as a GAN leaves in its critic.
So it marks them, and they are an error only if they reach a step without having been cleared.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from kungfu._frameworks._torch_optimizers import parameters_of
from kungfu._frameworks._torch_private import version_of
from kungfu.elastic._snapshots._adapters._base import ObjectAdapter

_MISTAKE = (
    "This step uses gradients from before the last state.commit(). They are no part of the State, "
    "so a crash or a resize would drop them while their samples count as done. When accumulating, "
    "commit only after the optimizer's step."
)


@dataclass
class _GradientHistory:
    """What has happened to one parameter's gradient. Versions count writes to the parameter."""

    version_at_backward: int | None = None  # None once a step has used it
    version_at_commit: int | None = None  # if it was unused at the last commit
    hook: Any = None  # until it is seen to have been cleared
    was_cleared: bool = False

    def unhook(self) -> None:
        if self.hook is not None:
            self.hook.remove()
            self.hook = None


_histories: dict[int, _GradientHistory] = {}  # by the parameter's id
_has_seen_optimizer = False


class GradientAdapter(ObjectAdapter):
    """The base of the adapters for objects whose parameters have gradients."""

    def parameters(self) -> Iterable[Any]:
        raise NotImplementedError

    def on_commit(self) -> None:
        for parameter, history in _track(self.parameters()):
            _check_update_by_hand(parameter, history)
            is_unused = history.version_at_backward == version_of(parameter) and _is_set(parameter)
            _mark(parameter, history, is_unused)
        super().on_commit()

    def on_new_membership(self) -> None:
        """Zeroes the gradients, so that every rank goes on as a new one does."""
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad = torch.zeros_like(parameter.grad)
        for parameter, history in _track(self.parameters()):
            history.version_at_backward = None
            if history.version_at_commit is not None:
                # Not zero, so that it still shows whether the script clears it.
                parameter.grad = torch.full_like(parameter, torch.finfo(parameter.dtype).tiny)
                _mark(parameter, history, True)
        super().on_new_membership()


def _track(parameters: Iterable[Any]) -> list[tuple[Any, _GradientHistory]]:
    """Pairs each trainable parameter with its history, which begins now if it has none."""
    _hook_optimizer_steps()
    trainable = [p for p in parameters if p.requires_grad and p.is_leaf]
    for parameter in trainable:
        if id(parameter) not in _histories:
            _histories[id(parameter)] = _GradientHistory()
            weakref.finalize(parameter, _histories.pop, id(parameter))
            parameter.register_post_accumulate_grad_hook(_after_backward)
    return [(parameter, _histories[id(parameter)]) for parameter in trainable]


@cache
def _hook_optimizer_steps() -> None:
    # Those of every optimizer, since one with no state need not be in the State.
    register_optimizer_step_post_hook(_after_step)


def _is_set(parameter: Any) -> bool:
    return parameter.grad is not None and bool(parameter.grad.any())


def _mark(parameter: Any, history: _GradientHistory, is_unused: bool) -> None:
    history.version_at_commit = version_of(parameter) if is_unused else None
    history.was_cleared = False
    history.unhook()
    if is_unused:
        history.hook = parameter.register_hook(partial(_before_backward, weakref.ref(parameter)))


def _before_backward(reference: weakref.ref[Any], _: Any) -> None:
    parameter = reference()
    history = _histories[id(parameter)]
    _check_update_by_hand(parameter, history)
    if not _is_set(parameter):
        history.was_cleared = True
        history.unhook()


def _after_backward(parameter: Any) -> None:
    _histories[id(parameter)].version_at_backward = version_of(parameter)


def _after_step(optimizer: Any, *_: Any) -> None:
    global _has_seen_optimizer
    _has_seen_optimizer, is_stale, was_cleared = True, False, False
    for parameter in parameters_of(optimizer):
        if (history := _histories.get(id(parameter))) is not None:
            is_stale = is_stale or (history.hook is not None and _is_set(parameter))
            # One stands for all, since the others may have come from other ranks.
            was_cleared |= history.was_cleared
            history.version_at_backward, history.was_cleared = None, False
            history.unhook()
    if is_stale and not was_cleared:
        raise ValueError(_MISTAKE)


def _check_update_by_hand(parameter: Any, history: _GradientHistory) -> None:
    """In a script with no optimizer, takes any write to a marked parameter for a step."""
    is_watched = history.hook and not _has_seen_optimizer
    if is_watched and history.version_at_commit != version_of(parameter):
        _mark(parameter, history, False)
        raise ValueError(_MISTAKE)
