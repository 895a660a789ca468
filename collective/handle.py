"""What the `*_async` calls return, and what becomes of a failure that nobody waits for."""

import math
import os
import time
from collections.abc import Callable, Iterable
from typing import Any, Generic, Protocol, TypeVar

from kungfu.native import KungFuError, lib
from kungfu.transport.arguments import check_timeout
from kungfu.transport.timers import Deadline

__all__ = [
    "Handle",
    "UnreportedFailure",
    "wait_all",
    "wait_any",
    "wait_quietly",
    "with_callback",
]

T = TypeVar("T", covariant=True)
# Gets a call's error, or None, each time that a wait has collected its result.
OnResult = Callable[[Exception | None], None] | None


# After spinning, `wait_any` sleeps for a share of what it has waited, up to this.
_LONGEST_PAUSE = 1e-3


class BackgroundCall(Protocol[T]):
    """What a `Handle` needs of a collective or a message. The call keeps its own deadline."""

    def done(self) -> bool:
        """Whether it has ended. Never blocks."""

    def wait_at_most(self, seconds: float | None) -> bool:
        """Returns whether it has ended. If not, or if the wait is interrupted, it goes on."""

    def result(self) -> T:
        """Returns its result or raises its error, once it has ended."""

    def drop(self) -> None:
        """Nobody will ask for the result any more. Runs in a finalizer."""


class _StillRunningError(KungFuError, TimeoutError):
    """A wait has timed out, but its call has not."""


class Handle(Generic[T]):
    """A call that runs in the background. Leave its arrays alone until `wait` has returned."""

    __slots__ = ("__weakref__", "_call", "_on_result")

    def __init__(self, call: BackgroundCall[T], on_result: OnResult = None) -> None:
        self._call, self._on_result = call, on_result

    def wait(self, *, timeout: float | None = None) -> T:
        """Returns the call's result, or raises its error.

        After `timeout` seconds it raises `TimeoutError`, and the call goes on.
        """
        seconds = None if timeout is None else check_timeout(timeout, 0)
        if not self._call.wait_at_most(seconds):
            raise _StillRunningError(
                f"The call has not ended after {seconds:g} s. It can be waited for again."
            )
        if self._on_result is None:
            return self._call.result()
        try:
            result = self._call.result()
        except Exception as error:
            self._on_result(error)
            raise
        self._on_result(None)
        return result

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._call.done()

    def __del__(self) -> None:
        self._call.drop()


def wait_all(handles: Iterable[Handle[Any]], *, timeout: float | None = None) -> list[Any]:
    """Returns the calls' results in order, or raises the first error once all have ended.

    After `timeout` seconds it raises `TimeoutError`, and the calls go on.
    """
    listed, deadline = _check_handles(handles), Deadline(check_timeout(timeout, math.inf))
    for index, handle in enumerate(listed):
        if not handle._call.wait_at_most(None if timeout is None else deadline.time_left):
            raise _StillRunningError(
                f"Call {index} of {len(listed)} has not ended after {deadline.timeout:g} s. "
                "They can be waited for again."
            )
    return [handle.wait() for handle in listed]


def wait_any(handles: Iterable[Handle[Any]], *, timeout: float | None = None) -> tuple[int, Any]:
    """Returns the index and the result of the first call that has ended, or raises its error.

    After `timeout` seconds it raises `TimeoutError`, and the calls go on.
    """
    listed, deadline = _check_handles(handles), Deadline(check_timeout(timeout, math.inf))
    if not listed:
        raise ValueError("wait_any needs at least one handle, or it would wait for ever")
    while True:
        for index, handle in enumerate(listed):
            if handle.done():
                return index, handle.wait()
        if not deadline.time_left:
            raise _StillRunningError(
                f"None of {len(listed)} calls has ended after {deadline.timeout:g} s. "
                "They can be waited for again."
            )
        if (waited := deadline.waited) < lib.kf_spin_seconds():
            os.sched_yield()
        else:
            listed[0]._call.wait_at_most(0)  # It raises on a thread that must not wait.
            time.sleep(min(waited / 16, _LONGEST_PAUSE))


def wait_quietly(handle: Handle[Any]) -> None:
    """Waits for the call's end, and leaves its result or error to the handle's owner."""
    handle._call.wait_at_most(None)


def _check_handles(handles: Iterable[Handle[Any]]) -> list[Handle[Any]]:
    if not isinstance(handles, Iterable):
        raise TypeError(f"handles must be a list of handles, not a {type(handles).__name__}")
    for handle in (listed := list(handles)):
        if not isinstance(handle, Handle):
            raise TypeError(
                f"handles must come from the *_async calls, but one is a {type(handle).__name__}"
            )
    return listed


def with_callback(handle: Handle[T], on_result: OnResult) -> Handle[T]:
    """Another handle of the same call, whose waits call `on_result`."""
    return Handle(handle._call, on_result)


class UnreportedFailure:
    """Keeps the failure of a call that nobody waited for, so that closing can raise it.

    It ignores calls that were open when the script last got an error, since it may drop those.
    """

    def __init__(self) -> None:
        self._error: BaseException | None = None
        self._started = self._last_raised = -math.inf

    def note_failure(self, error: BaseException, started: float) -> None:
        if self._started <= self._last_raised:
            self._error, self._started = error, started

    def note_raised(self) -> None:
        self._error, self._last_raised = None, time.monotonic()

    def has_raised_since(self, started: float) -> bool:
        return self._last_raised >= started

    def check(self) -> None:
        if (error := self._error) is not None and self._started > self._last_raised:
            self.note_raised()
            error.args = (f"A call that nobody waited for failed: {error}",)
            raise error
