"""The router as one group sees it, and the calls that the group has open on it.

Every call ends: at its deadline, when its peer leaves, or when the group closes. Unlike a
collective's, its failure touches no other call. Everything here runs on the loop.
"""

import asyncio
import hashlib
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from kungfu.collective._errors import CollectiveTimeoutError, MismatchError, PeerLostError
from kungfu.collective.handle import UnreportedFailure
from kungfu.collective.p2p._buffers import ReceiveBuffer, SendBuffer
from kungfu.native import KungFuError, RecordedCall
from kungfu.native.formatting import name_ranks
from kungfu.transport import Kind, PeerGoneError, Router, TransportTimeoutError
from kungfu.transport.timers import StallTimer

ControlHandler = Callable[[int, bytes], object]
T = TypeVar("T")

logger = logging.getLogger("kungfu")

_RANK_BYTES = 4
# Lets a call with no time left still finish what is ready for it.
_GRACE_SECONDS = 0.01
# What a rank sent before it left may still be on its way.
_LEAVER_SECONDS = 2.0


class GroupRouter:
    """Sends and receives bytes by rank, within the deadline of the call that is running."""

    def __init__(
        self,
        router: Router,
        addresses: Sequence[str],
        rank: int,
        prefix: str,
        stall_warning: float,
        recorder: Any,
    ) -> None:
        self._router, self._addresses = router, tuple(addresses)
        self.rank, self.size = rank, len(addresses)
        # Of fixed length, so that no choice of names can make two groups collide.
        self._prefix = hashlib.blake2b(prefix.encode(), digest_size=8).hexdigest()
        self.stall_warning, self.recorder = stall_warning, recorder
        self.is_closed = False
        self.calls: dict[asyncio.Task[Any] | None, PeerCall] = {}
        self.last_call_ended = asyncio.Event()
        # The tasks of calls that have a handle, and where their failures go.
        self.with_handles: dict[asyncio.Task[Any] | None, UnreportedFailure] = {}
        self.leavers: set[int] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._handled_names: set[str] = set()

    async def send(self, rank: int, name: str, data: Any, kind: Kind = Kind.PEER_TO_PEER) -> None:
        await self._call(self._router.send, rank, self._prefix + name, data, kind=kind)

    async def recv(self, rank: int, name: str, into: Any = None) -> bytes | memoryview:
        return await self._call(self._router.recv, rank, self._prefix + name, into=into)

    async def ping(self, rank: int) -> float:
        return await self._call(self._router.ping, rank)

    async def send_control(self, rank: int, name: str, data: bytes) -> None:
        # Our rank goes along, since the group may spell our address otherwise than the router.
        await self.send(rank, name, self.rank.to_bytes(_RANK_BYTES) + data, Kind.CONTROL)

    def on_control(self, name: str, handler: ControlHandler | None) -> None:
        def with_rank(peer: str, data: bytes) -> object:
            rank = int.from_bytes(data[:_RANK_BYTES])
            if len(data) < _RANK_BYTES or rank >= self.size:
                raise KungFuError(f"{peer} is not a rank of this group")
            assert handler is not None
            return handler(rank, data[_RANK_BYTES:])

        if handler is None:
            self._handled_names.discard(name)
            self._router.on_control(self._prefix + name, None)
        elif not self.is_closed:
            self._handled_names.add(name)
            self._router.on_control(self._prefix + name, with_rank)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Starts background work, which has no deadline."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def end_calls(self) -> None:
        """Fails every call, and returns once none holds a user's buffer."""
        self.is_closed = True
        for call in self.calls.values():
            call.abort(KungFuError(f"{call.label} failed: the group was closed during the call"))
        if self.calls:
            await self.last_call_ended.wait()

    async def end_background_work(self) -> None:
        while self._handled_names:
            self.on_control(self._handled_names.pop(), None)
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    async def _call(
        self, method: Callable[..., Awaitable[T]], rank: int, *arguments: Any, **options: Any
    ) -> T:
        # Background work belongs to no call. It lasts until its peer is lost or we close.
        call = self.calls.get(asyncio.current_task())
        seconds = math.inf
        if call is not None:
            seconds, call.is_in_router = call.timer.time_left, True
        try:
            return await method(self._addresses[rank], *arguments, timeout=seconds, **options)
        except PeerGoneError as error:
            raise PeerLostError(f"lost rank {rank}: {error}", [rank]) from error
        finally:
            if call is not None:
                call.is_in_router = False


class PeerCall:
    """One peer-to-peer call. Its deadline, or a lost peer, cancels the task that runs it."""

    is_in_router = False
    needs_every_rank = True
    sends = False
    _error: BaseException | None = None

    def __init__(
        self, router: GroupRouter, label: str, ranks: set[int], timeout: float, hint: str
    ) -> None:
        self.label, self.ranks = label, ranks
        self._router, self._timeout, self._hint = router, timeout, hint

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
            unreported = self._router.with_handles.get(self._task)
            # A receive that nobody waits for may time out, and that is no fault.
            if unreported is not None and (self.sends or isinstance(error, MismatchError)):
                unreported.note_failure(error, self.timer.started)
            raise
        finally:
            for buffer in buffers:
                buffer.release()

    def __enter__(self) -> None:
        router, task = self._router, asyncio.current_task()
        if router.is_closed:
            raise KungFuError(f"{self.label} failed: the group is closed")
        assert task is not None
        self._task, self._earlier_cancels = task, task.cancelling()
        router.calls[task] = self
        self.timer = StallTimer(self._timeout, router.stall_warning)
        self._set_alarm(self.timer.limit)
        self.check_leavers()
        self._record = router.recorder and RecordedCall(router.recorder, self.label)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._record:
            self._record.end(has_failed=error is not None)
        self._alarm.cancel()
        del self._router.calls[self._task]
        if self._router.is_closed and not self._router.calls:
            self._router.last_call_ended.set()
        only_ours = self._error is not None and self._task.uncancel() <= self._earlier_cancels
        if only_ours and isinstance(error, asyncio.CancelledError):
            error = self._error
        if isinstance(error, TransportTimeoutError):
            raise self._timeout_error(error.__cause__) from error.__cause__
        if isinstance(error, PeerLostError | MismatchError):
            error.args = (f"{self.label} failed: {error}",)
        if error is not None and error is self._error:
            raise error from error.__cause__

    def check_leavers(self) -> None:
        """Fails the call soon if ranks that it needs have left the group."""
        gone = self.ranks & self._router.leavers
        if gone and (self.needs_every_rank or gone == self.ranks):
            error = PeerLostError(f"{name_ranks(gone)} left the group", gone)
            self._task.get_loop().call_later(_LEAVER_SECONDS, self.abort, error)

    def abort(self, error: BaseException) -> None:
        """Makes the call raise `error`, unless it has ended or been aborted already."""
        if self._error is None and self._router.calls.get(self._task) is self:
            self._error = error
            self._task.cancel()

    def _set_alarm(self, seconds: float) -> None:
        self._alarm = self._task.get_loop().call_later(seconds + _GRACE_SECONDS, self._check_stall)

    def _check_stall(self) -> None:
        if seconds := self.timer.take_warning():
            logger.warning("%s has waited %g s. %s", self.label, seconds, self._hint)
        # In the router it times out by itself, and there it learns why a dial has failed.
        elif not (self.timer.time_left or self.is_in_router):
            self.abort(self._timeout_error(None))
        self._set_alarm(self.timer.due_in)

    def _timeout_error(self, dial_failure: BaseException | None) -> CollectiveTimeoutError:
        reason = self._hint if dial_failure is None else f"Could not connect: {dial_failure}"
        message = f"{self.label} timed out after {self._timeout:g} s. {reason}"
        return CollectiveTimeoutError(message, self.ranks)
