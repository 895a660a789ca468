"""Sends and receives that C has posted in one step, and how they become a `PeerCall` if need be.

A small message takes less than a microsecond in C, so the usual buffers and steps would be most of
its cost. They are made only if the call turns out to be slow or to fail.
"""

from collections.abc import Callable
from time import monotonic
from types import NoneType
from typing import Any, Generic, TypeVar

from kungfu.collective.p2p import _messages
from kungfu.collective.p2p._buffers import ReceiveBuffer
from kungfu.collective.p2p._call import WAIT_SECONDS, WITH_HANDLE, PeerCall, Steps
from kungfu.collective.p2p._open_calls import OpenCalls
from kungfu.native import WAITING, Transfer, lib

T = TypeVar("T")


def adopt(
    calls: OpenCalls,
    transfer: Transfer,
    array: Any,
    timeout: float | None,
    started: float,
    form: int,
    finish: Callable[[], Any] = NoneType,
) -> PeerCall[Any]:
    """A call that goes on with `transfer`. `array` may be a tuple that ends in a tensor."""

    def steps(call: PeerCall[Any]) -> Steps[Any]:
        if call.route.mode & lib.KF_SENDS:
            yield from _messages.finish(transfer)
        else:
            target = ReceiveBuffer(array[4].view(-1) if type(array) is tuple else array)
            if (note := (yield from _messages.fill(call, transfer, target))) is not None:
                raise _messages.mismatch(note, target)
            transfer.take()
        return finish()

    call = PeerCall(calls, transfer.route, timeout, steps)
    call.resume(transfer, started, form)
    return call


class Finished(Generic[T]):
    """A call that succeeded at once."""

    __slots__ = ("_result",)

    def __init__(self, result: T) -> None:
        self._result = result

    def done(self) -> bool:
        return True

    def wait_at_most(self, seconds: float | None) -> bool:
        return True

    def result(self) -> T:
        return self._result

    def drop(self) -> None:
        """Does nothing, since the loop's sweeps finish any call that needs it."""


class DirectCall(Finished[T]):
    """A call with a handle, for as long as it needs no more than C does."""

    __slots__ = ("_adopted", "_calls", "_posted", "route", "started")

    def __init__(
        self,
        calls: OpenCalls,
        transfer: Transfer,
        array: Any,
        timeout: float | None,
        finish: Callable[[], T],
    ) -> None:
        self._calls, self.route, self.started = calls, transfer.route, monotonic()
        self._adopted: PeerCall[T] | None = None
        # Until it has succeeded or been adopted.
        self._posted: Any = transfer, array, timeout, finish
        calls.all[self] = None
        calls.keep_sweeping()

    def done(self) -> bool:
        if (posted := self._posted) is not None:
            if not (has_succeeded := posted[0].settle(0)) and self._is_quiet(posted):
                return False
            self._conclude(has_succeeded)
        return self._adopted is None or self._adopted.done()

    def wait_at_most(self, seconds: float | None) -> bool:
        if (posted := self._posted) is not None:
            self._conclude(posted[0].settle(WAIT_SECONDS if seconds is None else 0))
        return self._adopted is None or self._adopted.wait_at_most(seconds)

    def result(self) -> T:
        return self._result if self._adopted is None else self._adopted.result()

    def check(self) -> bool:
        if (posted := self._posted) is not None:
            if self._is_quiet(posted) or not self._calls.lock.acquire(blocking=False):
                return False
            try:
                self._conclude(posted[0].state != WAITING and posted[0].settle(0))
            finally:
                self._calls.lock.release()
        return self._adopted is None or self._adopted.check()

    def receivers(self) -> set[int]:
        return {self.route.rank} if self.route.mode & lib.KF_SENDS and not self.check() else set()

    def _is_quiet(self, posted: Any) -> bool:
        return posted[0].state == WAITING and not self._calls.is_due(posted[2], self.started)

    def _conclude(self, has_succeeded: bool) -> None:
        with self._calls.lock:
            if self._posted is None:
                return
            transfer, array, timeout, finish = self._posted
            if self._adopted is None and has_succeeded:
                self._result = finish()
            else:
                since = self.started, WITH_HANDLE, finish
                self._adopted = self._adopted or adopt(
                    self._calls, transfer, array, timeout, *since
                )
                self._adopted.register()
            self._calls.all.pop(self, None)
            self._posted = None
