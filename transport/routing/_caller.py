"""The calls that this router makes to one peer."""

import asyncio
import math
from collections import deque
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from kungfu.native import Transfer
from kungfu.transport.errors import NoHandlerError, RemoteError, TransportTimeoutError
from kungfu.transport.routing import _envelopes as sorts
from kungfu.transport.routing._envelopes import ITEM, ITEM_OVERHEAD, REPLY, STREAM_WINDOW, Envelopes
from kungfu.transport.routing._payloads import Incoming, Outgoing

# What a server may hold for us under one name. One call of any size always goes. The caller
# enforces this, so the server needs no queue, and a cancel never waits behind calls.
_MOST_CALLS = 1024
_MOST_BYTES = 64 << 20
# Looking for deadlines that have passed takes at most a fixed share of the time.
_PAUSE_PER_CALL = 2e-6


class OutgoingCall:
    woken: asyncio.Future[None] | None = None
    is_sent = False
    is_over = False  # nothing more will be added to `replies`
    consumed = 0  # of a stream, since the server was last told

    def __init__(
        self, sort: int, number: int, name: str, payload: Outgoing, timeout: float, deadline: float
    ) -> None:
        self.sort, self.number, self.name, self.size = sort, number, name, payload.size
        self.payload: Outgoing | None = payload
        self.timeout, self.deadline = timeout, deadline
        self.sends: list[Transfer] = []
        # Each with its sort, its payload or error, and what it takes of a stream's window.
        self.replies: deque[tuple[int, Any, int]] = deque()

    def deliver(self, sort: int, value: Any, cost: int = 0) -> None:
        if not self.is_over:
            self.replies.append((sort, value, cost))
            self.is_over = sort != ITEM
            if self.woken is not None and not self.woken.done():
                self.woken.set_result(None)


@dataclass(slots=True)
class _Window:
    """The calls of one name that the server has not answered, and those that wait for room."""

    calls: int = 0
    size: int = 0
    waiting: dict[OutgoingCall, None] = field(default_factory=dict)

    def has_room(self, call: OutgoingCall) -> bool:
        return not self.calls or (self.calls < _MOST_CALLS and self.size + call.size <= _MOST_BYTES)


class Caller:
    """A call that is given up keeps its room until the server says that its handler has ended."""

    def __init__(self, envelopes: Envelopes) -> None:
        self._envelopes, self._peer = envelopes, envelopes.peer
        self._calls: dict[int, OutgoingCall] = {}
        self._windows: dict[str, _Window] = {}

    def begin(self, call: OutgoingCall) -> None:
        if (window := self._windows.get(call.name)) is None:
            window = self._windows[call.name] = _Window()
        self._calls[call.number] = call
        self._envelopes.wake_at(call.deadline)
        if window.waiting or not window.has_room(call):
            window.waiting[call] = None
        else:
            self._send(call, window)

    async def next_reply(self, call: OutgoingCall) -> tuple[int, Any]:
        """Returns ITEM, REPLY or END, with the payload."""
        peers = self._envelopes.peers
        if not call.replies:
            call.woken = peers.resources.loop.create_future()
            await call.woken
        sort, value, cost = call.replies.popleft()
        if sort > sorts.END:
            raise value
        if type(value) is Incoming:
            try:
                value = await value.receive(peers, call.name, call.deadline)
            except TransportTimeoutError:
                raise self._timeout_error(call, "Its reply had begun to arrive.") from None
        if cost and not call.is_over:
            call.consumed += cost
            if call.consumed >= STREAM_WINDOW // 4:
                self._envelopes.send(sorts.CONSUMED, call.number, call.consumed)
                call.consumed = 0
        return sort, value

    def finish(self, call: OutgoingCall) -> None:
        """Lets go of the caller's buffers, and cancels the call if it is still open."""
        call.is_over = True
        call.replies.clear()
        self._give_up(call)

    def on_envelope(self, sort: int, number: int, body: Any = None, size: int = 0) -> None:
        call = self._calls[number]
        if sort <= REPLY:
            value = Incoming(self._peer, body) if type(body) is list else body
            call.deliver(sort, value, size + ITEM_OVERHEAD if sort == ITEM else 0)
        else:
            call.deliver(sort, None if sort == sorts.END else self._error(call, sort, body))
        if sort != ITEM:
            del self._calls[number]
            window = self._windows[call.name]
            window.calls -= 1
            window.size -= call.size
            self._admit(call.name, window)

    def on_deadline(self, now: float) -> None:
        earliest = math.inf
        # Newest first, or each that left the line would let in the next, only to be cancelled.
        for call in reversed(list(self._calls.values())):
            if call.is_over:
                continue
            if call.deadline > now:
                earliest = min(earliest, call.deadline)
                continue
            status = "" if call.is_sent else "It was never sent: earlier calls had not ended."
            call.deliver(sorts.FAILED, self._timeout_error(call, status))
            self._give_up(call)
        self._envelopes.wake_at(max(earliest, now + _PAUSE_PER_CALL * len(self._calls)))

    def on_end(self) -> None:
        calls, self._calls = self._calls, {}
        self._windows.clear()
        for call in calls.values():
            call.deliver(sorts.FAILED, self._envelopes.error())

    def _send(self, call: OutgoingCall, window: _Window) -> None:
        payload = call.payload
        assert payload is not None
        call.payload, call.is_sent = None, True
        window.calls += 1
        window.size += call.size
        if payload.messages:
            call.sends = self._envelopes.send_parts(payload)
        seconds = call.deadline - monotonic()
        self._envelopes.send(call.sort, call.number, call.name, seconds, payload.body)

    def _admit(self, name: str, window: _Window) -> None:
        while window.waiting and window.has_room(call := next(iter(window.waiting))):
            del window.waiting[call]
            self._send(call, window)
        if not window.calls:
            del self._windows[name]

    def _give_up(self, call: OutgoingCall) -> None:
        while call.sends:
            call.sends.pop().retract()
        call.payload = None
        if call.number not in self._calls or self._envelopes.peers.resources.abandoned:
            return
        if call.is_sent:
            self._envelopes.send(sorts.CANCEL, call.number)
        else:
            del self._calls[call.number]
            del (window := self._windows[call.name]).waiting[call]
            self._admit(call.name, window)

    def _error(self, call: OutgoingCall, sort: int, body: Any) -> Exception:
        where = f"{call.name!r} at {self._peer.address}"
        if sort == sorts.CANCELLED:
            return self._timeout_error(call, "")
        if sort == sorts.UNKNOWN:
            served = ", ".join(map(repr, body)) or "nothing"
            return NoHandlerError(f"there is no handler for {where}, which serves {served}")
        type_name, text, traceback = body
        error = RemoteError(f"{where} raised {type_name}: {text}", type_name, text)
        error.add_note(f"On the server:\n{traceback}")
        return error

    def _timeout_error(self, call: OutgoingCall, status: str) -> Exception:
        text = f"calling {call.name!r} at {self._peer.address} timed out after {call.timeout:g} s."
        return TransportTimeoutError(f"{text} {status}".rstrip())
