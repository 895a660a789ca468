"""Calls the handlers of control messages: in order for each sender, and senders side by side."""

import asyncio
import inspect
import logging
import math
from collections.abc import Callable

from kungfu.native import TRANSFERRED, Transfer, lib, post_transfer
from kungfu.transport.errors import TransportError
from kungfu.transport.routing._core import RouterCore
from kungfu.transport.routing._peers import Peer
from kungfu.transport.routing._waiting import wait_for_transfer

logger = logging.getLogger("kungfu")

Handler = Callable[[str, bytes], object]

_PROBE = lib.KF_CONTROL | lib.KF_PROBES | lib.KF_UNATTENDED
_RECEIVE = lib.KF_CONTROL | lib.KF_RECEIVES | lib.KF_UNATTENDED


class ControlHandlers:
    def __init__(self, core: RouterCore) -> None:
        self._core = core
        self._handlers: dict[bytes, Handler] = {}
        self._serving: dict[tuple[Peer, bytes], Transfer | None] = {}
        core.mailbox.on_control = self._on_unclaimed

    def set(self, name: bytes, handler: Handler | None) -> None:
        if handler is not None:
            self._handlers[name] = handler
            if self._core.why_unusable is None:
                lib.kf_mailbox_repeat_notices(self._core.mailbox.native, name, len(name))
            return
        self._handlers.pop(name, None)
        for (_, served), receive in self._serving.items():
            if served == name and receive is not None:
                receive.retract()

    def _has_work(self, peer: Peer, name: bytes) -> bool:
        if name not in self._handlers or self._core.why_unusable is not None:
            return False
        return post_transfer(peer.handle, _PROBE, name, None, b"").state == TRANSFERRED

    def _on_unclaimed(self, number: int, name: bytes) -> None:
        peer = self._core.peers.by_number.get(number)
        if peer is not None and (peer, name) not in self._serving and self._has_work(peer, name):
            self._serving[peer, name] = None
            self._core.resources.spawn(self._serve(peer, name))

    async def _serve(self, peer: Peer, name: bytes) -> None:
        try:
            while self._has_work(peer, name):
                if (data := await self._receive(peer, name)) is not None:
                    await self._handle(peer.name, name, data)
        finally:
            del self._serving[peer, name]

    async def _receive(self, peer: Peer, name: bytes) -> bytes | None:
        """Receives the message that is on its way, or, if that is withdrawn, the next one."""
        transfer = self._serving[peer, name] = post_transfer(peer.handle, _RECEIVE, name, None, b"")
        try:
            await wait_for_transfer(self._core.peers, transfer, _RECEIVE, peer, "", math.inf)
        except TransportError:
            return None
        finally:
            self._serving[peer, name] = None
        return bytes(transfer.take())

    async def _handle(self, peer: str, name: bytes, data: bytes) -> None:
        try:
            outcome = self._handlers[name](peer, data)
            if inspect.isawaitable(outcome):
                await outcome
        except (Exception, asyncio.CancelledError):
            # Unless this task is the one cancelled, the handler only awaited something that was.
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise
            logger.exception("the handler for %r failed on a message from %s", name.decode(), peer)
