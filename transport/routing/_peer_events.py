"""The peers that are connected, and the callback that hears of their coming and going."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from kungfu.transport.connections._resources import RouterResources
from kungfu.transport.routing._peers import Peer

logger = logging.getLogger("kungfu")

PeerCallback = Callable[[str, str], object]

_FAILED = "the callback of on_peer failed for %s, %s"


class PeerEvents:
    """Each peer has "joined", and then "left" or "lost". An async callback gets them in turn."""

    def __init__(self, resources: RouterResources) -> None:
        self._resources = resources
        self.present: dict[Peer, None] = {}
        self._callback: PeerCallback | None = None
        self._running: dict[Peer, asyncio.Task[None]] = {}

    def set_callback(self, callback: PeerCallback | None) -> None:
        self._callback = callback
        for peer in list(self.present):
            if peer in self.present:
                self._report(peer, "joined")

    def join(self, peer: Peer) -> None:
        if peer not in self.present:
            self.present[peer] = None
            self._report(peer, "joined")

    def leave(self, peer: Peer) -> None:
        if peer in self.present:
            del self.present[peer]
            self._report(peer, "left" if peer.said_goodbye else "lost")

    def close(self) -> None:
        self._callback = None
        self.present.clear()

    def _report(self, peer: Peer, event: str) -> None:
        if (earlier := self._running.get(peer)) is not None:
            return earlier.add_done_callback(lambda _: self._report(peer, event))
        try:
            outcome = self._callback and self._callback(peer.name, event)
        except Exception:
            return logger.exception(_FAILED, peer.address, event)
        if inspect.isawaitable(outcome):
            task = self._running[peer] = self._resources.spawn(_finish(outcome, peer, event))
            task.add_done_callback(partial(self._forget, peer, outcome))

    def _forget(self, peer: Peer, outcome: object, task: object) -> None:
        del self._running[peer]
        if inspect.iscoroutine(outcome):
            outcome.close()  # A task that is cancelled before it starts has not awaited it.


async def _finish(outcome: Awaitable[object], peer: Peer, event: str) -> None:
    try:
        await outcome
    except Exception:
        logger.exception(_FAILED, peer.address, event)
