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
from kungfu.collective.p2p._call import PeerCall, Steps
from kungfu.collective.p2p._open_calls import OpenCalls
from kungfu.native import Transfer, lib

T = TypeVar("T")

_FIRST_WAIT_SECONDS = 0.05


def adopt(
    calls: OpenCalls,
    transfer: Transfer,
    array: Any,
    timeout: float | None,
    started: float,
    finish: Callable[[], Any] = NoneType,
) -> PeerCall[Any]:
    """A call that goes on with `transfer`. `array` is as `repeat_message` got it."""

    def steps(call: PeerCall[Any]) -> Steps[Any]:
        if call.route.mode & lib.KF_SENDS:
            yield from _messages.finish(transfer)
        else:
            target = ReceiveBuffer(array[0].original if type(array) is tuple else array)
            if (note := (yield from _messages.fill(call, transfer, target))) is not None:
                raise _messages.mismatch(note, target)
            transfer.take()
        return finish()

    call = PeerCall(calls, transfer.route, timeout, steps)
    call.transfers.append((transfer, transfer.route))
    call.recorded, call.started = transfer.recorded, started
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
    """A call with a handle. The loop's next sweep adopts it, unless it has succeeded by then."""

    __slots__ = ("_adopted", "_calls", "_posted")

    def __init__(
        self,
        calls: OpenCalls,
        transfer: Transfer,
        array: Any,
        timeout: float | None,
        finish: Callable[[], T],
    ) -> None:
        self._calls = calls
        self._adopted: PeerCall[T] | None = None
        # What `adopt` takes, until it has ended or been adopted.
        self._posted: Any = transfer, array, timeout, monotonic(), finish
        calls.direct[self] = None
        calls.keep_sweeping()

    def done(self) -> bool:
        if (posted := self._posted) is not None:
            if not posted[0].settle(0):
                is_young = monotonic() - posted[3] < _FIRST_WAIT_SECONDS
                return False if is_young and not posted[0].state else self._adopt().done()
            self._finish()
        return self._adopted is None or self._adopted.done()

    def wait_at_most(self, seconds: float | None) -> bool:
        if (posted := self._posted) is not None:
            if seconds is not None or not posted[0].settle(_FIRST_WAIT_SECONDS):
                return self._adopt().wait_at_most(seconds)
            self._finish()
        return self._adopted is None or self._adopted.wait_at_most(seconds)

    def result(self) -> T:
        return self._result if self._adopted is None else self._adopted.result()

    def check(self) -> bool:
        if (posted := self._posted) is not None and posted[0].settle(0):
            self._finish()
        call = self._adopt()
        return not isinstance(call, PeerCall) or call.check()

    def _finish(self) -> None:
        with self._calls.lock:
            if self._posted is not None:
                self._result = self._posted[4]()
                self._posted = None
                del self._calls.direct[self]

    def _adopt(self) -> "PeerCall[T] | Finished[None]":
        with self._calls.lock:
            if self._posted is not None:
                self._adopted = adopt(self._calls, *self._posted)
                self._posted = None
                self._adopted.start()
                del self._calls.direct[self]
        return self._adopted or Finished(None)
