"""Calls the handlers of control messages: in order for each sender, and senders side by side."""

import asyncio
import inspect
import logging
import math
from collections.abc import Callable

from kungfu.transport.errors import TransportError
from kungfu.transport.protocol._mailbox import Receive, Topic
from kungfu.transport.protocol.frames import Kind
from kungfu.transport.routing._core import RouterCore

logger = logging.getLogger("kungfu")

Handler = Callable[[str, bytes], object]


class ControlHandlers:
    def __init__(self, core: RouterCore) -> None:
        self._core, self._mailbox = core, core.mailbox
        self._handlers: dict[Topic, Handler] = {}
        self._serving: dict[tuple[str, Topic], Receive | None] = {}
        core.mailbox.on_unclaimed = self._on_unclaimed

    def set(self, name: bytes, handler: Handler | None) -> None:
        topic = (Kind.CONTROL, name)
        if handler is not None:
            self._handlers[topic] = handler
            for peer in self._mailbox.senders(topic):
                self._on_unclaimed(peer, topic)
            return
        self._handlers.pop(topic, None)
        for (_, served), receive in self._serving.items():
            if served == topic and receive is not None:
                receive.retract()
                receive.finish(TransportError("the handler was removed"))

    def _has_work(self, peer: str, topic: Topic) -> bool:
        is_handled = topic in self._handlers and self._core.why_unusable is None
        return is_handled and self._mailbox.holds(peer, topic)

    def _on_unclaimed(self, peer: str, topic: Topic) -> None:
        if self._has_work(peer, topic) and (peer, topic) not in self._serving:
            self._serving[peer, topic] = None
            self._core.resources.spawn(self._serve(peer, topic))

    async def _serve(self, peer: str, topic: Topic) -> None:
        try:
            while self._has_work(peer, topic):
                if (data := await self._receive(peer, topic)) is not None:
                    await self._handle(peer, topic, data)
        finally:
            del self._serving[peer, topic]

    async def _receive(self, peer: str, topic: Topic) -> bytes | None:
        """Receives the message that is on its way, or, if that is withdrawn, the next one."""
        receive = self._serving[peer, topic] = Receive(self._mailbox, topic, None)
        try:
            await self._core.run(receive, peer, math.inf, "a control handler")
        except TransportError:
            return None
        finally:
            self._serving[peer, topic] = None
        assert receive.message is not None
        return bytes(receive.message.take())

    async def _handle(self, peer: str, topic: Topic, data: bytes) -> None:
        try:
            outcome = self._handlers[topic](peer, data)
            if inspect.isawaitable(outcome):
                await outcome
        except (Exception, asyncio.CancelledError):
            # Unless this task is the one cancelled, the handler only awaited something that was.
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise
            logger.exception(
                "the handler for %r failed on a message from %s", topic[1].decode(), peer
            )
