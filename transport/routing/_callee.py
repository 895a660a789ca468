"""Runs the handlers for one peer's calls.

A plain handler of a small request runs in the turn that read it, with no task.
"""

import asyncio
import contextlib
import inspect
import logging
import math
import traceback
from collections.abc import AsyncGenerator, Callable, Generator
from contextvars import ContextVar
from functools import partial
from time import monotonic
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from kungfu.native import WAITING, Transfer, lib
from kungfu.transport.routing import _envelopes as sorts
from kungfu.transport.routing._envelopes import ITEM_OVERHEAD, STREAM_WINDOW, Envelopes
from kungfu.transport.routing._payloads import Incoming, pack_payload
from kungfu.transport.routing._waiting import wait_for_transfer

logger = logging.getLogger("kungfu")

CallHandler = Callable[[str, Any], object]

# With this much of its replies unsent, a peer's further calls wait.
_MOST_UNSENT = 64 << 20
# After this long, other peers get their turn.
_SECONDS_PER_TURN = 0.001
_LONGEST_TEXT = 16384
_MOST_NAMES_LISTED = 16
_GENERATORS = GeneratorType, AsyncGeneratorType

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


def time_left() -> float:
    """In a handler, the seconds until its caller gives up. Elsewhere, infinity."""
    return max(_deadline.get() - monotonic(), 0.0)


class _IncomingCall:
    task: asyncio.Task[None] | None = None
    is_cancelled = False
    # Of a stream: what its reader has yet to consume, and the event of that changing.
    ahead = 0
    has_room: asyncio.Event

    def __init__(self, sort: int, number: int, name: str, deadline: float, data: Any) -> None:
        self.sort, self.number, self.name, self.deadline = sort, number, name, deadline
        self.data = data


class Callee:
    def __init__(self, envelopes: Envelopes, handlers: dict[str, CallHandler]) -> None:
        self._envelopes, self._peer, self._handlers = envelopes, envelopes.peer, handlers
        self._resources = envelopes.peers.resources
        self._calls: dict[int, _IncomingCall] = {}  # all that are unanswered
        self._waiting: dict[int, _IncomingCall] = {}
        self.unsent = 0
        self._is_stopped = self._is_scheduled = False

    def on_envelope(self, sort: int, number: int, *fields: Any) -> None:
        if sort <= sorts.STREAM:
            name, seconds, body = fields
            data = Incoming(self._peer, body) if type(body) is list else body
            if not self._is_stopped:
                call = _IncomingCall(sort, number, name, monotonic() + seconds, data)
                self._calls[number] = self._waiting[number] = call
        elif (open_call := self._calls.get(number)) is None:
            pass
        elif sort == sorts.CANCEL:
            self._cancel(open_call)
        else:
            open_call.ahead -= fields[0]
            open_call.has_room.set()

    def start_waiting(self) -> None:
        turn_ends = math.inf
        while self._waiting and self.unsent < _MOST_UNSENT and not self._is_scheduled:
            if (now := monotonic()) > turn_ends:
                self._is_scheduled = True
                self._resources.loop.call_soon(self._take_next_turn)
                break
            turn_ends = min(turn_ends, now + _SECONDS_PER_TURN)
            call = self._calls[next(iter(self._waiting))]
            if now >= call.deadline or self._peer.why_leaving is not None:
                self._cancel(call)
            else:
                del self._waiting[call.number]
                self._start(call)

    def on_deadline(self, now: float) -> None:
        for call in list(self._calls.values()):
            if call.deadline <= now:
                self._cancel(call)
            else:
                self._envelopes.wake_at(call.deadline)

    def stop(self) -> None:
        """Cancels all handlers, and answers no more. The caller learns of the router's end."""
        calls, self._calls, self._is_stopped = self._calls, {}, True
        self._waiting.clear()
        for call in calls.values():
            # A handler may be the one that closes the router.
            if call.task is not asyncio.current_task(self._resources.loop):
                self._cancel(call)

    def _take_next_turn(self) -> None:
        self._is_scheduled = False
        if not self._resources.abandoned:
            self.start_waiting()

    def _cancel(self, call: _IncomingCall) -> None:
        if self._waiting.pop(call.number, None):
            self._answer(call, sorts.CANCELLED)
        elif call.task is not None and not call.is_cancelled:
            call.is_cancelled = True
            call.task.cancel()

    def _start(self, call: _IncomingCall) -> None:
        if (handler := self._handlers.get(call.name)) is None:
            self._answer(call, sorts.UNKNOWN, sorted(self._handlers)[:_MOST_NAMES_LISTED])
            return
        data, call.data = call.data, None
        token = _deadline.set(call.deadline)
        try:
            if type(data) is Incoming and data.receives:
                outcome: Any = self._receive_and_handle(call, handler, data)
            else:
                outcome = handler(
                    self._peer.name, data.unpack() if type(data) is Incoming else data
                )
            if not (hasattr(outcome, "__await__") or isinstance(outcome, _GENERATORS)):
                return self._reply(call, outcome)
            call.task = self._resources.spawn(self._run(call, outcome))
            call.task.add_done_callback(partial(self._end_task, call, outcome))
            self._envelopes.wake_at(call.deadline)
        except BaseException as error:
            self._fail(call, error)
        finally:
            _deadline.reset(token)

    async def _receive_and_handle(
        self, call: _IncomingCall, handler: CallHandler, incoming: Incoming
    ) -> Any:
        data = await incoming.receive(self._envelopes.peers, call.name, math.inf)
        outcome = handler(self._peer.name, data)
        return await outcome if hasattr(outcome, "__await__") else outcome

    async def _run(self, call: _IncomingCall, outcome: Any) -> None:
        try:
            if hasattr(outcome, "__await__"):
                outcome = await outcome
            if isinstance(outcome, _GENERATORS):
                await self._stream(call, outcome)
            else:
                self._reply(call, outcome)
        except GeneratorExit:
            raise
        except BaseException as error:
            # Unless the call was cancelled, the handler only awaited something that was.
            if call.is_cancelled and isinstance(error, asyncio.CancelledError):
                raise
            self._fail(call, error)

    def _end_task(self, call: _IncomingCall, outcome: object, task: object) -> None:
        if inspect.iscoroutine(outcome):
            outcome.close()  # A task that is cancelled before it starts has not awaited it.
        call.task = None
        self._answer(call, sorts.CANCELLED)

    async def _stream(self, call: _IncomingCall, generator: Any) -> None:
        items = generator if isinstance(generator, AsyncGenerator) else _in_turns(generator)
        call.has_room = asyncio.Event()
        async with contextlib.aclosing(items):
            if call.sort != sorts.STREAM:
                raise TypeError("this handler yields a stream. Read it with router.stream.")
            turn_ends = monotonic() + _SECONDS_PER_TURN
            async for item in items:
                if call.is_cancelled:
                    return
                await self._send_item(call, item)
                if monotonic() > turn_ends:
                    await asyncio.sleep(0)
                    turn_ends = monotonic() + _SECONDS_PER_TURN
        if (waiting := self._answer(call, sorts.END)) is not None:
            self._count_unsent(waiting, ITEM_OVERHEAD, math.inf)

    async def _send_item(self, call: _IncomingCall, item: Any) -> None:
        """Returns once the handler may change the item, and the reader has room for another."""
        envelopes, mode = self._envelopes, lib.KF_SENDS
        payload = pack_payload(item, envelopes.numbers)
        sends = envelopes.send_parts(payload)
        envelope = envelopes.send(sorts.ITEM, call.number, payload.body, payload.size)
        call.ahead += payload.size + ITEM_OVERHEAD
        try:
            for send in sends:
                await wait_for_transfer(envelopes.peers, send, mode, self._peer, "", math.inf)
        finally:
            for send in sends:
                send.retract()
        # Closing withdraws an item that waits for credit, so nothing may be sent after it.
        if envelope is not None:
            envelopes.peers.mailbox.watch(envelope, call.has_room.set, math.inf)
        while call.ahead >= STREAM_WINDOW or (envelope and envelope.state == WAITING):
            call.has_room.clear()
            await call.has_room.wait()

    def _reply(self, call: _IncomingCall, reply: Any) -> None:
        if call.is_cancelled or call.number not in self._calls:
            return
        payload = pack_payload(reply, self._envelopes.numbers)
        if payload.messages:
            sends = self._envelopes.send_parts(payload)
            for send, data in zip(sends, payload.messages.values(), strict=True):
                self._count_unsent(send, len(data), call.deadline)
        if (waiting := self._answer(call, sorts.REPLY, payload.body)) is not None:
            self._count_unsent(waiting, ITEM_OVERHEAD + payload.size, math.inf)

    def _count_unsent(self, send: Transfer, size: int, deadline: float) -> None:
        def end() -> None:
            send.retract()
            self.unsent -= size
            self.start_waiting()

        if self._envelopes.peers.mailbox.watch(send, end, deadline) == WAITING:
            self.unsent += size

    def _fail(self, call: _IncomingCall, error: BaseException) -> None:
        if call.is_cancelled:
            text = "the handler for %r failed after its call from %s was given up"
            logger.error(text, call.name, self._peer.address, exc_info=error)
        else:
            self._answer(call, sorts.FAILED, _describe(error))
        if isinstance(error, SystemExit | KeyboardInterrupt):
            self._resources.loop.call_soon(self._take_next_turn)
            raise error

    def _answer(self, call: _IncomingCall, sort: int, body: Any = None) -> Transfer | None:
        if self._calls.pop(call.number, None) is None or self._resources.abandoned:
            return None
        return self._envelopes.send(sort, call.number, body)


def _describe(error: BaseException) -> list[str]:
    summary = traceback.TracebackException.from_exception(error)
    text, lines = str(summary)[:_LONGEST_TEXT], "".join(summary.format()).rstrip()[-_LONGEST_TEXT:]
    return [each.encode(errors="replace").decode() for each in (type(error).__name__, text, lines)]


async def _in_turns(generator: Generator[Any, None, None]) -> AsyncGenerator[Any, None]:
    with contextlib.closing(generator):
        for item in generator:
            yield item
