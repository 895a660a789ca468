"""What one connection has to write, free of I/O.

- Messages are announced in the order of their sends: whole while they are small and credit lasts,
  otherwise as an offer, whose payload stays in the caller's buffer until the receiver asks.
- A send is done when its last byte has been written.
- A retracted send arrives whole or not at all, and its buffer is never read again.
"""

import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Callable

from kungfu.transport.errors import TransportError
from kungfu.transport.protocol import frames
from kungfu.transport.protocol._call import RouterCall
from kungfu.transport.protocol.frames import Kind


class Outgoing(RouterCall):
    outbox: "Outbox | None" = None
    ticket = 0
    kind = Kind.CONTROL

    def retract(self) -> None:
        if self.outbox is not None:
            self.outbox.retract(self)


class Send(Outgoing):
    offered = False
    position = 0

    def __init__(self, name: bytes, payload: memoryview, kind: Kind = Kind.PEER_TO_PEER) -> None:
        self.name, self.payload, self.kind = name, payload, kind

    def progress(self) -> str:
        if self.offered and not self.position:
            return "The peer never asked for the message. Does it receive with this name and kind?"
        return ""


class Ping(Outgoing):
    sent_at = answered_at = 0.0


class Outbox:
    """Turns calls into frames. Write `pending()`, then report how much went to `advance()`."""

    def __init__(self) -> None:
        self.on_pending: Callable[[], None] = lambda: None
        self._tickets = itertools.count(1)
        self._credit = frames.CREDIT_WINDOW
        self._signals = bytearray()
        self._ready: OrderedDict[int, Outgoing] = OrderedDict()
        self._unanswered: dict[int, Outgoing] = {}
        self._pieces: deque[memoryview] = deque()
        self._writing: Send | None = None
        self._leaving = False
        self.said_goodbye = False

    def submit(self, call: Outgoing) -> None:
        waiting = len(self._ready) + len(self._unanswered) + (self._writing is not None)
        if waiting >= frames.MOST_WAITING_SENDS and isinstance(call, Send):
            limit = f"{frames.MOST_WAITING_SENDS} sends of one kind to one peer are waiting already"
            call.finish(TransportError(f"{limit}. Await some, or let the peer receive them."))
            return
        call.outbox, call.ticket = self, next(self._tickets)
        self._ready[call.ticket] = call
        self.on_pending()

    def retract(self, call: Outgoing) -> None:
        call.outbox = None
        unfinished = self._ready.pop(call.ticket, None) or self._unanswered.pop(call.ticket, None)
        if call is self._writing:
            # A frame that has begun must end, so the rest of it goes from a copy.
            self._pieces = deque([memoryview(b"".join(self._pieces))])
            self._writing = None
        if isinstance(unfinished, Send) and unfinished.offered:
            self.signal(frames.WITHDRAW, call.ticket)

    def signal(self, frame: int, ticket: int = 0, size: int = 0) -> None:
        """Sends a bare header ahead of everything that has not begun."""
        if not self.said_goodbye:
            self._signals += frames.encode(frame, ticket, size)
            self.on_pending()

    def add_credit(self, amount: int) -> None:
        self._credit += amount

    def answer(self, ticket: int) -> None:
        """Handles the peer's ASK or PONG. Its call may since have been retracted."""
        call = self._unanswered.pop(ticket, None)
        if isinstance(call, Ping):
            call.answered_at = time.perf_counter()
            call.finish()
        elif call is not None:
            self._ready[ticket] = call
            self.on_pending()

    def leave(self) -> None:
        """Says goodbye after what can go without a further answer from the peer."""
        self._leaving = True
        self.on_pending()

    def pending(self) -> memoryview | None:
        if not self._pieces:
            self._begin_frame()
        return self._pieces[0] if self._pieces else None

    def advance(self, count: int) -> None:
        piece = self._pieces.popleft()
        if count < len(piece):
            self._pieces.appendleft(piece[count:])
        elif not self._pieces and (send := self._writing) is not None:
            self._writing = None
            if send.position == len(send.payload):
                send.finish()

    def _begin_frame(self) -> None:
        if self._signals:
            self._pieces.append(memoryview(self._signals))
            self._signals = bytearray()
        elif self._ready:
            call = self._ready.popitem(last=False)[1]
            if isinstance(call, Send):
                self._begin_send(call)
            elif isinstance(call, Ping):
                call.sent_at = time.perf_counter()
                self._unanswered[call.ticket] = call
                self._pieces.append(memoryview(frames.encode(frames.PING, call.ticket)))
        elif self._leaving and not self.said_goodbye:
            self.said_goodbye = True
            offers = [call for call in self._unanswered.values() if isinstance(call, Send)]
            last = [frames.encode(frames.WITHDRAW, offer.ticket) for offer in offers]
            self._pieces.append(memoryview(b"".join(last) + frames.encode(frames.GOODBYE)))
            self._unanswered.clear()

    def _begin_send(self, send: Send) -> None:
        size = len(send.payload)
        cost = frames.credit_cost(send.name, size)
        if send.offered:
            body = send.payload[send.position : send.position + frames.CHUNK]
            header = frames.encode(frames.DATA, send.ticket, len(body))
        elif size <= frames.LARGEST_EAGER_MESSAGE and cost <= self._credit:
            self._credit -= cost
            body = send.payload
            header = frames.encode(frames.MESSAGE, send.ticket, size, send.name)
        else:
            send.offered = True
            self._unanswered[send.ticket] = send
            offer = frames.encode(frames.OFFER, send.ticket, size, send.name)
            self._pieces.append(memoryview(offer))
            return
        send.position += len(body)
        if send.position < size:
            self._ready[send.ticket] = send
        self._writing = send
        if len(body) <= frames.LARGEST_JOINED_PAYLOAD:
            self._pieces.append(memoryview(header + body))
        else:
            self._pieces += (memoryview(header), body)
