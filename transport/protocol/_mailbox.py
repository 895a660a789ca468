"""Matches messages to receives, free of I/O.

- Within a (peer, kind, name), the oldest message goes to the oldest receive.
- A message is matched when its header arrives, so its payload lands in the receiver's buffer.
- A retracted receive puts its message back in its old place, with the bytes received so far.
- A withdrawn message puts its receive back in its old place.
"""

import bisect
import io
import itertools
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from typing import Generic, TypeVar

from kungfu.transport.errors import TransportError
from kungfu.transport.protocol._call import RouterCall

# A kind and a name.
Topic = tuple[int, bytes]


class _MessageBuffer(io.BytesIO):
    def __del__(self) -> None:
        """Does nothing. From Python 3.13, BytesIO's complains if a view of it outlives it."""


class Message:
    """An incoming message, from its header on. `on_claim` is called when a receive takes it."""

    order = 0
    received = 0
    complete = False
    receive: "Receive | None" = None
    _target: memoryview | None = None
    _store: io.BytesIO | None = None

    def __init__(self, peer: str, topic: Topic, size: int, on_claim: Callable[[], None]) -> None:
        self.peer, self.topic, self.size = peer, topic, size
        self.on_claim: Callable[[], None] | None = on_claim

    def move_to(self, into: memoryview | None) -> None:
        """Continues in the buffer `into`, or else in memory of the message's own."""
        before = self._target
        if into is not None:
            self._store, self._target = None, into[: self.size]
        elif self._store is None:
            self._target = None  # The caller's buffer is let go even if memory runs out.
            # Unlike a bytearray, a BytesIO turns into bytes without a copy.
            self._store = _MessageBuffer(bytes(self.size))
            self._target = self._store.getbuffer()
        else:
            return
        if before is not None and self.received:
            self._target[: self.received] = before[: self.received]

    def space(self) -> memoryview:
        """Where the next byte goes. Asked before every write, because it may move."""
        if self._target is None:
            raise TransportError(f"there was no memory for a message of {self.size} bytes")
        return self._target[self.received :]

    def fill(self, count: int) -> None:
        self.received += count
        if self.received == self.size:
            self.complete = True
            if self.receive is not None:
                self.receive.finish()

    def take(self) -> bytes | memoryview:
        target, store = self._target, self._store
        assert target is not None
        self._target = self._store = self.receive = None
        if store is None:
            return target
        target.release()
        return store.getvalue()


class Receive(RouterCall):
    order = 0
    peer: str | None = None
    message: Message | None = None

    def __init__(self, mailbox: "Mailbox", topic: Topic, into: memoryview | None) -> None:
        self._mailbox, self.topic, self.into = mailbox, topic, into

    def retract(self) -> None:
        self._mailbox.retract(self)

    def progress(self) -> str:
        if self.message is None:
            return "No such message came. Does the sender use this name and kind?"
        return f"Only {self.message.received} of {self.message.size} bytes came."


_Item = TypeVar("_Item", Message, Receive)
_order_of = attrgetter("order")


class _TopicQueues(Generic[_Item]):
    """Items by topic and peer, oldest first. Empty queues go, so unique names leave nothing."""

    def __init__(self) -> None:
        self.topics: dict[Topic, dict[str | None, deque[_Item]]] = {}

    def add(self, item: _Item) -> None:
        queue = self.topics.setdefault(item.topic, {}).setdefault(item.peer, deque())
        if not queue or queue[-1].order < item.order:
            queue.append(item)
        else:
            bisect.insort(queue, item, key=_order_of)

    def remove(self, item: _Item) -> None:
        peers = self.topics.get(item.topic, {})
        queue = peers.get(item.peer)
        if not queue:
            return
        # Not a scan: a peer that leaves withdraws thousands, from behind thousands more.
        index = 0 if queue[0] is item else bisect.bisect_left(queue, item.order, key=_order_of)
        if index < len(queue) and queue[index] is item:
            del queue[index]
        if not queue:
            del peers[item.peer]
            if not peers:
                del self.topics[item.topic]

    def oldest(self, topic: Topic, peer: str | None) -> _Item | None:
        """The oldest that suits `peer`. On either side, None suits every peer."""
        peers = self.topics.get(topic)
        if peers is None:
            return None
        oldest = None
        for queue in peers.values() if peer is None else (peers.get(peer), peers.get(None)):
            if queue and (oldest is None or queue[0].order < oldest.order):
                oldest = queue[0]
        return oldest


class Mailbox:
    def __init__(self) -> None:
        self.on_unclaimed: Callable[[str, Topic], None] = lambda peer, topic: None
        self._order = itertools.count(1)
        self._messages = _TopicQueues[Message]()
        self._receives = _TopicQueues[Receive]()

    def senders(self, topic: Topic) -> list[str]:
        return [peer for peer in self._messages.topics.get(topic, ()) if peer is not None]

    def holds(self, peer: str, topic: Topic) -> bool:
        return self._messages.oldest(topic, peer) is not None

    def deliver(self, message: Message) -> None:
        message.order = message.order or next(self._order)
        while (receive := self._receives.oldest(message.topic, message.peer)) is not None:
            self._receives.remove(receive)
            if self._match(message, receive):
                return
        self._messages.add(message)
        self.on_unclaimed(message.peer, message.topic)

    def post(self, receive: Receive, peer: str | None) -> None:
        receive.peer, receive.order = peer, receive.order or next(self._order)
        message = self._messages.oldest(receive.topic, peer)
        if message is None:
            self._receives.add(receive)
        elif self._match(message, receive):
            self._messages.remove(message)

    def retract(self, receive: Receive) -> None:
        message, receive.message = receive.message, None
        if message is None:
            self._receives.remove(receive)
        else:
            message.receive = None
            message.move_to(None)
            self.deliver(message)

    def withdraw(self, message: Message) -> None:
        receive, message.receive = message.receive, None
        if receive is None:
            self._messages.remove(message)
        else:
            receive.message = None
            self.post(receive, receive.peer)

    def cut_off(self, message: Message) -> None:
        """Drops a dead sender's message, and later ones of its name, which could pass for it."""
        queue = self._messages.topics.get(message.topic, {}).get(message.peer)
        while queue and queue[-1].order > message.order:
            self._messages.remove(queue[-1])
        self.withdraw(message)

    def clear(self) -> None:
        self._messages.topics.clear()

    def _match(self, message: Message, receive: Receive) -> bool:
        """Pairs the two. A receive that cannot hold the message fails, and the message stays."""
        if receive.into is not None and len(receive.into) < message.size:
            name = message.topic[1].decode(errors="replace")
            receive.finish(
                ValueError(
                    f"the message {name!r} from {message.peer} has {message.size} bytes, but into= "
                    f"holds {len(receive.into)}. Receive it again with a larger buffer."
                )
            )
            return False
        try:
            message.move_to(receive.into)
        except (MemoryError, OverflowError):
            receive.finish(MemoryError(f"no memory for {message.size} bytes from {message.peer}"))
            return False
        message.receive, receive.message = receive, message
        on_claim, message.on_claim = message.on_claim, None
        if on_claim is not None:
            on_claim()
        if message.complete:
            receive.finish()
        return True
