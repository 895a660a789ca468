"""Every resumable link of one router, by its id."""

import asyncio
import errno
import os
from collections import deque
from collections.abc import Callable

from kungfu.transport.connections._handshaker import (
    Handshaker,
    Identity,
    Intent,
    LinkRequest,
    Welcome,
)
from kungfu.transport.connections._link import ResumableLink
from kungfu.transport.connections._monitor import LinkMonitor
from kungfu.transport.connections._resources import RouterResources
from kungfu.transport.connections._resuming import Resumer
from kungfu.transport.connections._stream import ByteStream


class LinkTable:
    """Makes links, answers the handshakes that name one, and counts their faults."""

    def __init__(self, resources: RouterResources, handshaker: Handshaker, family: int) -> None:
        self.resources, self.times = resources, handshaker.times
        self._handshaker, self._family = handshaker, family
        # By id, and whether this end dialled: a router may dial itself.
        self.open: dict[tuple[bytes, bool], ResumableLink] = {}
        self.resuming: set[asyncio.Task[None]] = set()
        # For each peer, the resumes and the bad records. Other threads read it whole.
        self.faults: dict[str, tuple[int, int]] = {}
        self.fault_hooks: list[Callable[[int, int], None]] = []
        # Kept for the peer to ask, so that both ends give the same reason.
        self._failures: deque[tuple[bytes, str]] = deque(maxlen=256)
        self._monitor: LinkMonitor | None = None

    def make(self, link_id: bytes | None = None) -> ResumableLink:
        """A link that has no connection yet. The dialler chooses its id."""
        if self._monitor is None:
            self._monitor = LinkMonitor(self.resources, self.times.interval, self._check)
        is_dialler, address = link_id is None, self._handshaker.address
        link = ResumableLink(self, self._monitor, link_id or os.urandom(16), address, is_dialler)
        link.allocate(is_encrypted=self._handshaker.tls is not None)
        self.open[link.id, is_dialler] = link
        return link

    def answer(self, request: LinkRequest) -> Welcome | None:
        """The acceptor's last record, or None if the request is for a new link."""
        link = self.open.get((request.id, request.intent == Intent.PROBE))
        if link is None:
            if request.intent == Intent.OPEN:
                return None
            return Welcome(ended=dict(self._failures).get(request.id, ""))
        if request.intent != Intent.PROBE and request.generation <= link.generation:
            raise ConnectionAbortedError("a later attempt has resumed the link")
        # A probe may be older than the connection that we now have.
        if request.generation >= link.generation:
            link.disconnect(errno.ENETRESET)
        return Welcome(received=link.received)

    def accept(
        self, stream: ByteStream, identity: Identity, request: LinkRequest
    ) -> ResumableLink | None:
        """Takes the stream once it has been answered. Returns the link, if that is a new one."""
        known = self.open.get((request.id, False))
        if request.intent == Intent.PROBE or (known is None and request.intent != Intent.OPEN):
            stream.close()
            return None
        link = known or self.make(request.id)
        link.peer = identity.address
        link.connect(stream, request.generation, request.received)
        return None if known else link

    def resume(self, link: ResumableLink) -> asyncio.Task[None]:
        task = self.resources.spawn(Resumer(link, self._handshaker, self._family).run())
        self.resuming.add(task)
        task.add_done_callback(self.resuming.discard)
        return task

    def count_fault(self, link: ResumableLink, resumes: int, bad_records: int) -> None:
        before = self.faults.get(link.peer, (0, 0))
        self.faults[link.peer] = before[0] + resumes, before[1] + bad_records
        for hook in self.fault_hooks:
            hook(resumes, bad_records)

    def forget(self, link: ResumableLink) -> None:
        self.open.pop((link.id, link.is_dialler), None)
        if link.failure is not None:
            self._failures.append((link.id, link.failure))

    def close(self) -> None:
        for link in list(self.open.values()):
            link.close()
        if self._monitor is not None:
            self._monitor.close()
            self._monitor = None

    def _check(self) -> bool:
        is_in_use = [link.check() for link in list(self.open.values())]
        return any(is_in_use)
