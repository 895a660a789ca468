"""Ends every wait: by its deadline, or when the group closes. Owns the background tasks."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any, Self

from kungfu.collective._errors import (
    CollectiveTimeoutError,
    MismatchError,
    PeerLostError,
    Unreported,
)
from kungfu.native import KungFuError, RecordedCall
from kungfu.native.formatting import name_ranks
from kungfu.transport import TransportTimeoutError

logger = logging.getLogger("kungfu")

# Lets a call with no time left still finish what is ready for it.
_GRACE_SECONDS = 0.01
# What a rank sent before it left may still be on its way.
_LEAVER_SECONDS = 2.0


class Supervisor:
    def __init__(self) -> None:
        self.why_unusable: str | None = "the group has not started"
        self.calls: dict[asyncio.Task[Any] | None, Call] = {}
        # The tasks of calls that have a handle, and where their failures go.
        self.unattended: dict[asyncio.Task[Any] | None, Unreported] = {}
        self.leavers: set[int] = set()
        self.recorder: Any = None
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def end_calls(self) -> None:
        """Returns once no call holds a user's buffer."""
        self.why_unusable = "the group is closed"
        ended = []
        for call in self.calls.values():
            call.abort(KungFuError(f"{call.what} failed: the group was closed during the call"))
            call.ended = asyncio.get_running_loop().create_future()
            ended.append(call.ended)
        if ended:
            await asyncio.wait(ended)

    async def end_tasks(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)


class Call:
    """The body of one user's call. It is interrupted by cancelling, so it needs no other care."""

    is_in_router = False
    needs_every_rank = True
    sends = False
    _leaver_timer: asyncio.TimerHandle | None = None
    ended: asyncio.Future[None] | None = None
    _error: BaseException | None = None
    _note: RecordedCall | None = None

    def __init__(
        self,
        supervisor: Supervisor,
        what: str,
        ranks: set[int],
        timeout: float,
        stall_warning: float | None,
        hint: str,
    ) -> None:
        self.what, self.ranks = what, ranks
        self._supervisor, self._hint = supervisor, hint
        self._timeout, self._stall_warning = timeout, stall_warning

    def __enter__(self) -> Self:
        if self._supervisor.why_unusable is not None:
            raise KungFuError(f"{self.what} failed: {self._supervisor.why_unusable}")
        task = asyncio.current_task()
        assert task is not None
        self._task, self._earlier_cancels = task, task.cancelling()
        self._started = time.monotonic()
        self._deadline = self._started + self._timeout
        self._supervisor.calls[task] = self
        if self._stall_warning and self._stall_warning < self._timeout:
            self._timer = task.get_loop().call_later(self._stall_warning, self._warn)
        else:
            self._set_expiry()
        self.mind_leavers()
        if self._supervisor.recorder:
            self._note = RecordedCall(self._supervisor.recorder, self.what)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._note is not None:
            self._note.end(has_failed=error is not None)
        self._timer.cancel()
        if self._leaver_timer is not None:
            self._leaver_timer.cancel()
        del self._supervisor.calls[self._task]
        if self.ended is not None:
            self.ended.set_result(None)
        if self._error is not None:
            only_ours = self._task.uncancel() <= self._earlier_cancels
            if only_ours and isinstance(error, asyncio.CancelledError):
                raise self._explained(self._error) from self._error.__cause__
        if isinstance(error, TransportTimeoutError):
            raise self._timeout_error(error.__cause__) from error.__cause__
        if error is not None:
            self._explained(error)

    def note_failure(self, error: KungFuError) -> None:
        """A receive that nobody waits for may time out, and a receiver may leave without asking."""
        unreported = self._supervisor.unattended.get(self._task)
        if unreported is not None and (self.sends or isinstance(error, MismatchError)):
            unreported.note_failure(error, self._started)

    def time_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)

    def mind_leavers(self) -> None:
        gone = self.ranks & self._supervisor.leavers
        if gone and (self.needs_every_rank or gone == self.ranks) and self._leaver_timer is None:
            error = PeerLostError(f"{name_ranks(gone)} left the group", gone)
            self._leaver_timer = self._task.get_loop().call_later(
                _LEAVER_SECONDS, self.abort, error
            )

    def abort(self, error: BaseException) -> None:
        if self._error is None and self._supervisor.calls.get(self._task) is self:
            self._error = error
            self._task.cancel()

    def _explained(self, error: BaseException) -> BaseException:
        if isinstance(error, PeerLostError | MismatchError):
            error.args = (f"{self.what} failed: {error}",)
        return error

    def _warn(self) -> None:
        logger.warning("%s has waited %g s. %s", self.what, self._stall_warning, self._hint)
        self._set_expiry()

    def _set_expiry(self) -> None:
        delay = self.time_left() + _GRACE_SECONDS
        self._timer = self._task.get_loop().call_later(delay, self._expire)

    def _expire(self) -> None:
        if self.is_in_router:  # It times out there, which knows why a dial has failed.
            self._set_expiry()
        else:
            self.abort(self._timeout_error(None))

    def _timeout_error(self, dial_failure: BaseException | None) -> CollectiveTimeoutError:
        reason = self._hint if dial_failure is None else f"Could not connect: {dial_failure}"
        message = f"{self.what} timed out after {self._timeout:g} s. {reason}"
        return CollectiveTimeoutError(message, self.ranks)
