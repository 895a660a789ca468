"""What one connection has read, free of I/O. Holds the peer to its credit and to the limits."""

from functools import partial

from kungfu.transport.errors import ProtocolError
from kungfu.transport.protocol import frames
from kungfu.transport.protocol._mailbox import Mailbox, Message
from kungfu.transport.protocol._outbox import Outbox


class Inbox:
    def __init__(self, peer: str, kind: int, mailbox: Mailbox, outbox: Outbox) -> None:
        self._peer, self._kind, self._mailbox, self._outbox = peer, kind, mailbox, outbox
        self._offers: dict[int, Message] = {}
        self._arriving: Message | None = None
        self._credit_used = 0
        self._credit_freed = 0
        self.heard_goodbye = False

    def on_frame(self, frame: int, ticket: int, size: int, name: bytes) -> Message | None:
        self._arriving = None
        if frame == frames.MESSAGE:
            self._arriving = self._on_message(size, name)
        elif frame == frames.DATA:
            self._arriving = self._on_data(ticket, size)
        elif frame == frames.OFFER:
            self._on_offer(ticket, size, name)
        elif frame in (frames.ASK, frames.PONG):
            self._outbox.answer(ticket)
        elif frame == frames.CREDIT:
            self._outbox.add_credit(size)
        elif frame == frames.PING:
            self._outbox.signal(frames.PONG, ticket)
        elif frame == frames.WITHDRAW:
            if ticket not in self._offers:
                raise ProtocolError("a withdrawal of something never offered")
            self._mailbox.withdraw(self._offers.pop(ticket))
        else:
            self.heard_goodbye = True
        return self._arriving

    def end(self) -> None:
        """Drops the messages that can no longer be completed."""
        unfinished = set(self._offers.values())
        if self._arriving is not None and not self._arriving.complete:
            unfinished.add(self._arriving)
        self._offers.clear()
        self._arriving = None
        for message in sorted(unfinished, key=lambda message: message.order):
            self._mailbox.cut_off(message)

    def _on_message(self, size: int, name: bytes) -> Message:
        cost = frames.credit_cost(name, size)
        self._credit_used += cost
        if size > frames.LARGEST_EAGER_MESSAGE or self._credit_used > frames.CREDIT_WINDOW:
            raise ProtocolError(f"a message of {size} bytes without the credit for it")
        message = Message(self._peer, (self._kind, name), size, partial(self._free_credit, cost))
        self._mailbox.deliver(message)
        if message.receive is None:
            message.move_to(None)
        return message

    def _free_credit(self, cost: int) -> None:
        self._credit_freed += cost
        # In batches, or each message would cost a frame back.
        if self._credit_freed >= frames.CREDIT_WINDOW // 8:
            freed, self._credit_freed = self._credit_freed, 0
            self._credit_used -= freed
            self._outbox.signal(frames.CREDIT, size=freed)

    def _on_offer(self, ticket: int, size: int, name: bytes) -> None:
        if ticket in self._offers or len(self._offers) >= frames.MOST_WAITING_SENDS:
            raise ProtocolError("a repeated offer, or too many of them")
        if self._kind == frames.Kind.CONTROL and size > frames.LARGEST_CONTROL_MESSAGE:
            raise ProtocolError(f"a control message of {size} bytes")
        ask = partial(self._outbox.signal, frames.ASK, ticket)
        self._offers[ticket] = Message(self._peer, (self._kind, name), size, ask)
        self._mailbox.deliver(self._offers[ticket])

    def _on_data(self, ticket: int, size: int) -> Message:
        message = self._offers.get(ticket)
        if message is None or message.on_claim or size > message.size - message.received:
            raise ProtocolError(f"{size} bytes of data that nobody asked for")
        if message.received + size == message.size:
            del self._offers[ticket]
        return message
