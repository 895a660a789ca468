"""Lanes: authenticated connections that the router lends out whole."""

import asyncio
import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kungfu.transport.connections._handshaker import Purpose
from kungfu.transport.connections._link import Stream
from kungfu.transport.connections._stream import ByteStream

logger = logging.getLogger("kungfu")


class Lane:
    """A named byte stream to `.peer`, with no framing of the router's.

    `.socket` is non-blocking, and not registered with the loop. With `.has_rings`, the bytes go
    through `.link` alone. Stop using both, on every thread, before closing the lane or its router.
    """

    def __init__(self, stream: Stream, peer: str, registry: set["Lane"]) -> None:
        self.peer = peer
        self.link: Any = stream.link
        self.is_local = stream.is_local
        self.has_rings = stream.rings is not None
        # For our own layers, whose lanes between hosts are resumable and so have no one socket.
        self.stream, self._registry = stream, registry
        registry.add(self)

    @property
    def socket(self) -> socket.socket:
        assert isinstance(self.stream, ByteStream)
        return self.stream.plain.socket

    def close(self) -> None:
        """Closes now. Between hosts, what was sent and is not yet acknowledged may be lost."""
        self._registry.discard(self)
        self.stream.close()

    async def finish(self, timeout: float) -> None:
        """Closes once the peer's host has all that was sent, or at the latest after `timeout`."""
        try:
            await self.stream.finish(timeout)
        finally:
            self.close()


class ConnectionCall:
    """A caller's request for a lane or a channel, while the router works on it."""

    done = False
    error: BaseException | None = None
    wake: Callable[[], None] | None = None

    def retract(self) -> None:
        """Gives back whatever the call had claimed."""

    def progress(self) -> str:
        """How far the call got, for the message of a timeout."""
        return ""

    def finish(self, error: BaseException | None = None) -> None:
        self.done, self.error = True, error
        if self.wake is not None:
            self.wake()

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.retract()
            self.finish(error)


class OpenChannel(ConnectionCall):
    """Waits for the channel that carries calls, whichever end dials it."""


@dataclass(eq=False)
class OpenLane(ConnectionCall):
    purpose: Purpose
    task: asyncio.Task[None] | None = None
    lane: Lane | None = None

    def retract(self) -> None:
        if self.lane is not None:
            self.lane.close()
        elif self.task is not None:
            self.task.cancel()


class AcceptLane(ConnectionCall):
    peer = ""
    lane: Lane | None = None

    def __init__(self, acceptor: "LaneAcceptor", name: bytes) -> None:
        self._acceptor, self.name = acceptor, name

    def retract(self) -> None:
        self._acceptor.retract(self)

    def progress(self) -> str:
        return "The peer did not open a lane of this name."


class LaneAcceptor:
    """Hands incoming lanes to `accept_lane` calls, or else to callbacks, or else keeps them."""

    most_unclaimed = 1024

    def __init__(self) -> None:
        self.open: set[Lane] = set()
        self._unclaimed: list[tuple[bytes, Lane]] = []
        self._waiting: list[AcceptLane] = []
        self._callbacks: dict[bytes, Callable[[Lane], object]] = {}

    def has_room(self, peer: str, name: bytes) -> bool:
        is_expected = name in self._callbacks or self._waiter(peer, name) is not None
        return is_expected or len(self._unclaimed) < self.most_unclaimed

    def deliver(self, name: bytes, lane: Lane, *, is_oldest: bool = False) -> None:
        if (call := self._waiter(lane.peer, name)) is not None:
            self._waiting.remove(call)
            call.lane = lane
            call.finish()
        elif name in self._callbacks:
            try:
                self._callbacks[name](lane)
            except Exception:
                logger.exception("the callback for the lane %r failed", name.decode())
                lane.close()
        else:
            self._unclaimed.insert(0 if is_oldest else len(self._unclaimed), (name, lane))

    def post(self, call: AcceptLane, peer: str) -> None:
        call.peer = peer
        for index, (name, lane) in enumerate(self._unclaimed):
            if (name, lane.peer) == (call.name, peer):
                call.lane = self._unclaimed.pop(index)[1]
                call.finish()
                return
        self._waiting.append(call)

    def retract(self, call: AcceptLane) -> None:
        lane, call.lane = call.lane, None
        if lane is not None:
            self.deliver(call.name, lane, is_oldest=True)
        elif call in self._waiting:
            self._waiting.remove(call)

    def set_callback(self, name: bytes, callback: Callable[[Lane], object] | None) -> None:
        if callback is None:
            self._callbacks.pop(name, None)
            return
        self._callbacks[name] = callback
        early = [lane for other, lane in self._unclaimed if other == name]
        self._unclaimed = [entry for entry in self._unclaimed if entry[0] != name]
        for lane in early:
            self.deliver(name, lane)

    def _waiter(self, peer: str, name: bytes) -> AcceptLane | None:
        return next((c for c in self._waiting if (c.peer, c.name) == (peer, name)), None)
