"""Ends every wait: by its deadline, or when the group closes. Owns the background tasks."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, Self

from kungfu.collective._errors import CollectiveTimeoutError, MismatchError, PeerLostError
from kungfu.native import KungFuError

logger = logging.getLogger("kungfu")


class Supervisor:
    def __init__(self) -> None:
        self.why_unusable: str | None = "the group has not started"
        self.calls: dict[Call, asyncio.Future[None] | None] = {}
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
        for call, waiter in list(self.calls.items()):
            call.abort(KungFuError(f"{call.what} failed: the group was closed during the call"))
            self.calls[call] = waiter = waiter or asyncio.get_running_loop().create_future()
            ended.append(waiter)
        if ended:
            await asyncio.wait(ended)

    async def end_tasks(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)


class Call:
    """The body of one user's call. It is interrupted by cancelling, so it needs no other care."""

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
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        if self._supervisor.why_unusable is not None:
            raise KungFuError(f"{self.what} failed: {self._supervisor.why_unusable}")
        task = asyncio.current_task()
        assert task is not None
        self._task, self._earlier_cancels = task, task.cancelling()
        self._supervisor.calls[self] = None
        if self._stall_warning and self._stall_warning < self._timeout:
            self._timer = task.get_loop().call_later(self._stall_warning, self._warn)
        else:
            self._timer = task.get_loop().call_later(self._timeout, self._expire)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._timer.cancel()
        if (waiter := self._supervisor.calls.pop(self)) is not None:
            waiter.set_result(None)
        if self._error is not None:
            only_ours = self._task.uncancel() <= self._earlier_cancels
            if only_ours and isinstance(error, asyncio.CancelledError):
                raise self._explained(self._error) from self._error.__cause__
        if error is not None:
            self._explained(error)

    def abort(self, error: BaseException) -> None:
        if self._error is None and self in self._supervisor.calls:
            self._error = error
            self._task.cancel()

    def _explained(self, error: BaseException) -> BaseException:
        if isinstance(error, PeerLostError | MismatchError):
            error.args = (f"{self.what} failed: {error}",)
        return error

    def _warn(self) -> None:
        waited = self._stall_warning or 0
        logger.warning("%s has waited %g s. %s", self.what, waited, self._hint)
        self._timer = self._task.get_loop().call_later(self._timeout - waited, self._expire)

    def _expire(self) -> None:
        message = f"{self.what} timed out after {self._timeout:g} s. {self._hint}"
        self.abort(CollectiveTimeoutError(message, self.ranks))
