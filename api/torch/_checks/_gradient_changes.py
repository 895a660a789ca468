"""Notices a script that changes its own gradient where one process would change the combined one.

Clipping the ranks' gradients and then averaging them is not clipping their average. The rule: once
the script has read a gradient from autograd, it may only clear it. Until then it may scale, mask,
shift or replace it, since nothing that it does can depend on the values.

Breaking the rule raises. Reducing at a gradient's first read would instead be a collective, which a
rank that only logs would make alone.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from kungfu import MismatchError
from kungfu._core import current_world
from kungfu._frameworks import _torch_private as private
from kungfu.torch._checks import _watched_tensors as watched
from kungfu.torch._checks._checksum import deep_checksum


class FinishedSum:
    """Keeps a gradient that has been summed over the ranks from being summed again.

    A mean of means is the mean, but a sum of sums is not the sum. So before a backward pass adds to
    a finished sum, or another optimizer takes it, each rank is left with only its share.
    """

    def __init__(self, parameter: Any) -> None:
        self._parameter = parameter
        self.forget()

    def forget(self) -> None:
        self._ranks, self._maker = 1, ""
        # The sum and its version, once a step has used it. The script may then write over it.
        self._used: tuple[weakref.ref[Any], int] | None = None

    @property
    def is_complete(self) -> bool:
        return self._ranks > 1 or self._parameter.grad is None

    def note(self, maker: str, ranks: int) -> None:
        self.forget()
        if self._parameter.grad is not None:
            self._ranks, self._maker = ranks, maker

    def note_step(self) -> None:
        if self._ranks > 1 and self._used is None and (grad := self._parameter.grad) is not None:
            self._used = weakref.ref(grad), _version(grad)

    def take_share(self, reducer: str = "") -> None:
        """Divides a finished sum by the number of ranks.

        To the reducer that made it, one that a step has used is a new gradient, set by hand.
        """
        grad, used = self._parameter.grad, self._used
        if self._ranks > 1 and grad is not None:
            is_intact = used is not None and used[1] == _version(grad) and used[0]() is grad
            if used is None or (is_intact and reducer != self._maker):
                grad.detach().div_(self._ranks)
        self.forget()


class GradientWatch:
    """Follows one parameter's gradient, from backward until it is combined."""

    def __init__(self, parameter: Any) -> None:
        self.saw_backward = self.is_shifted = self.is_rewritten = False
        self.is_manual = True  # whether the last pass was autograd.grad's, and not backward's
        self.found_inf: Any = None  # where `scaler.unscale_` noted whether it overflowed
        self.sum, self._parameter = FinishedSum(parameter), parameter
        self._unread: list[weakref.ref[Any]] = []  # the gradient, and linear functions of it
        self._read: tuple[Any, Any] | None = None  # the gradient when first read, and a copy
        self._version = 0
        self._was_changed = self._has_aliases = False
        # Each is called with the parameter, after a backward pass has added to its gradient.
        self.listeners: set[weakref.ref[Callable[[Any], None]]] = set()  # A WeakSet is slower.
        self._add_hooks()

    def is_changed(self) -> bool:
        """Whether it was changed after it was read. Clearing it does not count."""
        with private.unwatched():
            if (grad := self._parameter.grad) is None:
                return False
            return (self._was_changed or self._differs(grad)) and has_nonzero(grad)

    def freeze_verdict(self) -> None:
        self._was_changed = self.is_changed()
        self._release()

    def end(self) -> None:
        self._release()
        self.saw_backward = self._was_changed = self.is_shifted = self.is_rewritten = False

    def note_linear(self, result: Any = None, *, shifts: bool = False) -> None:
        """Notes a use that may have written to the gradient, but did not read it."""
        self.is_shifted |= shifts and self.saw_backward
        if watched.start_watching(result, self):
            self._unread.append(weakref.ref(result))
        if (grad := self._parameter.grad) is not None:
            with private.unwatched():
                self._version = _version(grad)

    def note_read(self, *, is_aliased: bool = False) -> None:
        """Keeps a copy of the gradient, to compare it with later."""
        is_counted = self.saw_backward or watched.watch_of(self._parameter.grad) is self
        self.freeze_verdict()
        if not is_counted:  # What autograd.grad returned has not been made the gradient.
            return
        if (grad := self._parameter.grad) is None:
            self._read = None, None
        else:
            self._read = grad, private.snapshot(grad, lazily=not is_aliased)
            self._version = _version(grad)

    def _add_hooks(self) -> None:
        """Hooks each accumulation into `.grad`, also of a parameter that is frozen or lazy now."""
        parameter, watch = self._parameter, weakref.proxy(self)
        # A compiled function may call backward.
        before = torch.compiler.disable(lambda grad: watch._before_pass(grad))
        after = torch.compiler.disable(lambda _: watch._after_pass())
        was_trainable = parameter.requires_grad
        parameter.requires_grad_(True)
        weakref.finalize(self, parameter.register_hook(unserializable_hook(before)).remove)
        weakref.finalize(self, parameter.register_post_accumulate_grad_hook(after).remove)
        parameter.requires_grad_(was_trainable)

    def _release(self) -> None:
        while self._unread:
            if (tensor := self._unread.pop()()) is not None:
                watched.stop_watching(tensor)
        self._read = None

    def _differs(self, grad: Any) -> bool:
        if self._read is None:  # TorchScript and extensions write without asking Python.
            is_unread = self.saw_backward and bool(self._unread) and grad is self._unread[0]()
            return is_unread and self._is_written(grad)
        original, copy = self._read
        if original is None:
            return True
        if grad is original and self._is_written(grad):
            self.is_rewritten |= has_nonzero(grad)
        elif grad is original and private.can_watch():
            if watched.is_unwritten(copy) and watched.is_unwritten(grad):
                return False
        grad, copy = grad.detach(), copy.to(grad.device, grad.dtype)
        if grad.is_sparse and copy.is_sparse:
            return deep_checksum(grad.coalesce()) != deep_checksum(copy.coalesce())
        grad, copy = grad.to_dense(), copy.to_dense()
        # The checksums are for NaN, which equals nothing.
        return not torch.equal(grad, copy) and deep_checksum(grad) != deep_checksum(copy)

    def _is_written(self, grad: Any) -> bool:
        return _version(grad) != self._version

    def _before_pass(self, incoming: Any) -> None:
        self.sum.take_share()
        self._was_changed = self.is_changed()
        if (grad := self._parameter.grad) is None:
            self.is_shifted = self.is_rewritten = self._has_aliases = False
        else:
            # Asked now, since autograd holds an alias of its own while the later hook runs.
            is_sole_user = private.can_watch() and not private.has_aliases(grad, self._parameter)
            self._has_aliases = not is_sole_user
        # Only autograd.grad skips the later hook. Guessing from the last pass keeps backward fast.
        was_manual, self.is_manual = self.is_manual, True
        if was_manual and not (self.saw_backward or torch.is_grad_enabled() or _is_alone()):
            self._release()
            if private.can_watch():
                self.note_linear(incoming)

    def _after_pass(self) -> None:
        self.saw_backward, self.is_manual = True, False
        self._release()
        if _is_alone():
            return
        if private.can_watch() and not self._has_aliases:
            self.note_linear(self._parameter.grad)
        if not self._unread:
            with private.unwatched():
                self.note_read(is_aliased=True)
        for reference in self.listeners:
            if listener := reference():
                listener(self._parameter)


# Optimizers that share a parameter share its watch, so that one's reduction is no change.
_watches: weakref.WeakValueDictionary[int, GradientWatch] = weakref.WeakValueDictionary()


class GradientWatches(list[GradientWatch]):
    """The watches of one optimizer's parameters."""

    def __init__(self, on_gradient: Callable[[Any], None] | None = None) -> None:
        self.allows_changes, self._on_gradient = False, on_gradient

    def watch_all(self, parameters: Iterable[Any]) -> None:
        with private.unwatched():  # A lazy parameter refuses these questions.
            self[:] = [
                _watches.get(id(p)) or _watches.setdefault(id(p), GradientWatch(p))
                for p in parameters
                if (p.is_floating_point() or p.is_complex()) and p.is_leaf and not p.is_inference()
            ]
        if self._on_gradient is not None:
            for watch in self:
                alive = {reference for reference in watch.listeners if reference()}
                watch.listeners = alive | {weakref.ref(self._on_gradient)}

    def report(self, *, is_mean: bool = True) -> tuple[bool, bool]:
        """Whether any gradient was changed after it was read, and whether any was added to.

        A limit that clipped no rank's gradient would not clip their mean, but might clip their sum.
        """
        watches = () if self.allows_changes else self
        is_changed = any(w.is_changed() or (w.is_rewritten and not is_mean) for w in watches)
        return is_changed, any(w.is_shifted for w in watches)

    def note_overflow(self) -> None:
        """Tells a GradScaler that has looked only at this rank's gradients."""
        for watch in self:
            if watch.found_inf is not None:
                watch.found_inf.fill_(1)

    def freeze_verdict(self) -> None:
        """Keeps the report as it is now, whatever is done to the gradients next."""
        for watch in self:
            watch.freeze_verdict()

    def end(self) -> None:
        for watch in self:
            watch.end()


def refuse_changes(label: str, edited: float, shifted: float, shares: Iterable[float]) -> None:
    """Raises if the sums of the ranks' `GradientWatches.report` show a change.

    `shares` says for each parameter how often a shift on every rank that has its gradient would
    count in the result. One process would make it once.
    """
    if edited or (shifted and not set(shares) <= {0, 1}):
        raise MismatchError(
            f"A rank changed its own gradients before {label} combined them, as clipping does, "
            "so the step would not be that of one process.\nCall "
            "optimizer.synchronize() after backward and before the change. To change each rank's "
            "own gradients on purpose, do it inside `with optimizer.own_gradients():`."
        )


def _is_alone() -> bool:
    return (world := current_world()) is not None and world.size() == 1


def has_nonzero(grad: Any) -> bool:
    return bool((private.sparse_values(grad) if grad.is_sparse else grad).count_nonzero())


def _version(grad: Any) -> int:
    return 0 if grad.is_inference() else int(private.version_of(grad))
