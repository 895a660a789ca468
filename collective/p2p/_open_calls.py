"""Ends every peer-to-peer wait: at its deadline, when its peer leaves, or when the group closes.

Unlike a collective's, a call's failure touches no other call. Everything here runs on the loop.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from kungfu.collective._errors import (
    CollectiveTimeoutError,
    MismatchError,
    PeerLostError,
    Unreported,
)
from kungfu.collective.p2p._buffers import ReceiveBuffer, SendBuffer
from kungfu.collective.waiting import StallTimer
from kungfu.native import KungFuError, RecordedCall
from kungfu.native.formatting import name_ranks
from kungfu.transport import TransportTimeoutError

T = TypeVar("T")

logger = logging.getLogger("kungfu")

# Lets a call with no time left still finish what is ready for it.
_GRACE_SECONDS = 0.01
# What a rank sent before it left may still be on its way.
_LEAVER_SECONDS = 2.0


class OpenPeerCalls:
    """A group's running calls and background tasks, and the settings that the calls share."""

    def __init__(self, stall_warning: float, recorder: Any) -> None:
        self.stall_warning, self.recorder = stall_warning, recorder
        self.is_closed = False
        self.calls: dict[asyncio.Task[Any] | None, PeerCall] = {}
        # The tasks of calls that have a handle, and where their failures go.
        self.unattended: dict[asyncio.Task[Any] | None, Unreported] = {}
        self.leavers: set[int] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Starts background work, which has no deadline."""
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def end_calls(self) -> None:
        """Fails every call, and returns once none holds a user's buffer."""
        self.is_closed, ended = True, []
        for call in self.calls.values():
            call.abort(KungFuError(f"{call.label} failed: the group was closed during the call"))
            call.ended = asyncio.get_running_loop().create_future()
            ended.append(call.ended)
        if ended:
            await asyncio.wait(ended)

    async def end_tasks(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)


class PeerCall:
    """One call of the user's. It ends its work by cancelling, so that needs no other care."""

    is_in_router = False
    needs_every_rank = True
    sends = False
    ended: asyncio.Future[None] | None = None
    _leaver_alarm: asyncio.TimerHandle | None = None
    _error: BaseException | None = None

    def __init__(
        self, open_calls: OpenPeerCalls, label: str, ranks: set[int], timeout: float, hint: str
    ) -> None:
        self.label, self.ranks = label, ranks
        self._open_calls, self._timeout, self._hint = open_calls, timeout, hint

    async def run(
        self,
        buffers: list[SendBuffer | ReceiveBuffer],
        work: Callable[..., Coroutine[Any, Any, T]],
        *arguments: Any,
    ) -> T:
        """Awaits `work(*arguments)`, and then releases `buffers`."""
        try:
            with self:
                return await work(*arguments)
        except (CollectiveTimeoutError, MismatchError) as error:
            unreported = self._open_calls.unattended.get(self._task)
            # A receive that nobody waits for may time out, and that is no fault.
            if unreported is not None and (self.sends or isinstance(error, MismatchError)):
                unreported.note_failure(error, self.timer.started)
            raise
        finally:
            for buffer in buffers:
                buffer.release()

    def __enter__(self) -> None:
        open_calls, task = self._open_calls, asyncio.current_task()
        if open_calls.is_closed:
            raise KungFuError(f"{self.label} failed: the group is closed")
        assert task is not None
        self._task, self._earlier_cancels = task, task.cancelling()
        open_calls.calls[task] = self
        self.timer = StallTimer(self._timeout, open_calls.stall_warning)
        self._set_alarm(self.timer.limit)
        self.check_leavers()
        self._record = open_calls.recorder and RecordedCall(open_calls.recorder, self.label)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._record:
            self._record.end(has_failed=error is not None)
        self._alarm.cancel()
        if self._leaver_alarm is not None:
            self._leaver_alarm.cancel()
        del self._open_calls.calls[self._task]
        if self.ended is not None:
            self.ended.set_result(None)
        if self._error is not None:
            only_ours = self._task.uncancel() <= self._earlier_cancels
            if only_ours and isinstance(error, asyncio.CancelledError):
                raise self._labelled(self._error) from self._error.__cause__
        if isinstance(error, TransportTimeoutError):
            raise self._timeout_error(error.__cause__) from error.__cause__
        if error is not None:
            self._labelled(error)

    def check_leavers(self) -> None:
        """Fails the call soon if ranks that it needs have left the group."""
        gone = self.ranks & self._open_calls.leavers
        if gone and (self.needs_every_rank or gone == self.ranks) and self._leaver_alarm is None:
            error = PeerLostError(f"{name_ranks(gone)} left the group", gone)
            loop = self._task.get_loop()
            self._leaver_alarm = loop.call_later(_LEAVER_SECONDS, self.abort, error)

    def abort(self, error: BaseException) -> None:
        """Makes the call raise `error`, unless it has ended or been aborted already."""
        if self._error is None and self._open_calls.calls.get(self._task) is self:
            self._error = error
            self._task.cancel()

    def _labelled(self, error: BaseException) -> BaseException:
        if isinstance(error, PeerLostError | MismatchError):
            error.args = (f"{self.label} failed: {error}",)
        return error

    def _set_alarm(self, seconds: float) -> None:
        self._alarm = self._task.get_loop().call_later(seconds + _GRACE_SECONDS, self._check_stall)

    def _check_stall(self) -> None:
        self.timer.check(self._warn, self._time_out)
        self._set_alarm(self.timer.due_in)

    def _warn(self, seconds: float) -> None:
        logger.warning("%s has waited %g s. %s", self.label, seconds, self._hint)

    def _time_out(self, seconds: float) -> None:
        if not self.is_in_router:  # It times out there, which knows why a dial has failed.
            self.abort(self._timeout_error(None))

    def _timeout_error(self, dial_failure: BaseException | None) -> CollectiveTimeoutError:
        reason = self._hint if dial_failure is None else f"Could not connect: {dial_failure}"
        message = f"{self.label} timed out after {self._timeout:g} s. {reason}"
        return CollectiveTimeoutError(message, self.ranks)
