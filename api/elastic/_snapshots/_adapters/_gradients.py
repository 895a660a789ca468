"""Refuses a step that uses gradients from before a commit, which a change of membership drops.

A commit cannot tell such gradients from those that are never used, as a GAN leaves in its critic.
So it marks them, and they are an error only if they reach a step without having been cleared.
"""

import weakref
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from kungfu._frameworks._torch_optimizers import parameters_of
from kungfu._frameworks._torch_private import version_of
from kungfu._frameworks._torch_tensors import is_dtensor
from kungfu.elastic._snapshots._adapters._base import ObjectAdapter

_MISTAKE = (
    "This step uses gradients from before the last state.commit(). They are no part of the State, "
    "so a crash or a resize would drop them while their samples count as done. When accumulating, "
    "commit only after the optimizer's step."
)

_histories: dict[int, "_GradientHistory"] = {}  # by the parameter's id
_has_seen_optimizer = False


class GradientAdapter(ObjectAdapter):
    """The base of the adapters for objects whose parameters have gradients."""

    def parameters(self) -> list[Any]:
        return list(self.target.parameters())

    def on_commit(self) -> None:
        mark_unused_gradients(self.parameters())
        super().on_commit()

    def on_new_membership(self) -> None:
        """Zeroes the gradients, so that every rank goes on as a new one does."""
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad = torch.zeros_like(parameter.grad)
        for parameter, history in _trainable(self.parameters()):
            history.version_at_backward = None
            if history.version_at_commit is not None:
                # Not zero, so that it still shows whether the script clears it.
                parameter.grad = torch.full_like(parameter, torch.finfo(parameter.dtype).tiny)
                history.mark(True)
        super().on_new_membership()


def mark_unused_gradients(parameters: list[Any]) -> None:
    for parameter, history in _trainable(parameters):
        history.check_update_by_hand()
        is_unchanged = history.version_at_backward == version_of(parameter)
        history.mark(is_unchanged and _is_set(parameter))


def _trainable(parameters: list[Any]) -> list[tuple[Any, "_GradientHistory"]]:
    """Pairs each trainable parameter with its history, which begins now if it has none."""
    _hook_optimizer_steps()
    trainable = [p for p in parameters if p.requires_grad and p.is_leaf]
    return [(p, _histories.get(id(p)) or _GradientHistory(p)) for p in trainable]


class _GradientHistory:
    """What has happened to one parameter's gradient. Versions count writes to the parameter."""

    def __init__(self, parameter: Any) -> None:
        self._parameter: Any = weakref.ref(parameter)
        self.version_at_backward: int | None = None  # None once a step has used it
        self.version_at_commit: int | None = None  # if it was unused at the last commit
        self.hook: Any = None  # until it is seen to have been cleared
        self.was_cleared = False
        _histories[id(parameter)] = self
        weakref.finalize(parameter, _histories.pop, id(parameter))
        parameter.register_post_accumulate_grad_hook(self._after_backward)

    def mark(self, is_unused: bool) -> None:
        self.unhook()
        self.version_at_commit = version_of(self._parameter()) if is_unused else None
        if is_unused:
            self.hook = self._parameter().register_hook(self._before_backward)
            self._marked = weakref.ref(grad := self._parameter().grad), version_of(grad)

    def unhook(self, *, was_cleared: bool = False) -> None:
        if self.hook is not None:
            self.hook.remove()
        self.hook, self.was_cleared = None, was_cleared

    def check_update_by_hand(self) -> None:
        """In a script with no optimizer, takes any write to a marked parameter for a step."""
        is_watched = self.hook and not _has_seen_optimizer
        if is_watched and self.version_at_commit != version_of(self._parameter()):
            self.mark(False)
            raise ValueError(_MISTAKE)

    def _before_backward(self, _: Any) -> None:
        self.check_update_by_hand()
        if not _is_set(self._parameter()):
            self.unhook(was_cleared=True)

    def _after_backward(self, parameter: Any) -> None:
        self.version_at_backward = version_of(parameter)
        # FSDP2 calls no hook before backward, and adds to a gradient without counting the write.
        if self.hook is not None and is_dtensor(grad := parameter.grad):
            if grad is not self._marked[0]() or version_of(grad) != self._marked[1]:
                self.unhook(was_cleared=True)


@cache
def _hook_optimizer_steps() -> None:
    # Those of every optimizer, since one with no state need not be in the State.
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Any, *_: Any) -> None:
    global _has_seen_optimizer
    _has_seen_optimizer, is_stale, was_cleared = True, False, False
    for parameter in parameters_of(optimizer):
        if (history := _histories.get(id(parameter))) is not None:
            is_stale = is_stale or (history.hook is not None and _is_set(parameter))
            # One stands for all, since the others may have come from other ranks.
            was_cleared |= history.was_cleared
            history.version_at_backward = None
            history.unhook()
    if is_stale and not was_cleared:
        raise ValueError(_MISTAKE)


def _is_set(parameter: Any) -> bool:
    # Ranks must agree, and each has only a part of a DTensor.
    return (grad := parameter.grad) is not None and (is_dtensor(grad) or bool(grad.any()))
