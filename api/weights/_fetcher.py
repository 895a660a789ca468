"""Fetches each version that the publisher assigns, and passes it on to other subscribers."""

import asyncio
import contextlib
import logging
import math
import socket
from collections import deque
from collections.abc import Awaitable, Iterator
from time import monotonic
from typing import Any

import msgpack

from kungfu.native import KungFuError
from kungfu.transport import Router, TransportError, TransportTimeoutError, host_of
from kungfu.transport.timers import Deadline
from kungfu.weights._chunks import Manifest, decode
from kungfu.weights._download import Download
from kungfu.weights._endpoint import Changes

logger = logging.getLogger("kungfu")

_CHUNKS_IN_FLIGHT = 32
_PULSE_SECONDS = 0.5
# A relay that is silent for longer is frozen or out of reach, and is avoided for a while.
_PING_SECONDS, _AVOID_SECONDS = 2.0, 60.0


class _UnavailableError(Exception):
    """This source cannot give the version."""


class Fetcher:
    """It holds two versions: the newest that is whole, and the one before or after it."""

    def __init__(self, router: Router, publisher: str, changes: Changes, *, relays: bool) -> None:
        self._router, self._publisher, self._changes = router, publisher, changes
        self._relays = relays
        self.whole: Download | None = None
        self.other: Download | None = None
        self.chunks_taken = 0
        self._avoided: dict[str, float] = {}  # until when
        self._tickets: deque[bytes] = deque(maxlen=256)  # of the latest downloads, kept or not
        # The next in the chain usually asks for the very changes that have just come.
        self._recent: deque[tuple[tuple[bytes, bytes, int], Any]] = deque(maxlen=_CHUNKS_IN_FLIGHT)
        router.serve("chunk", self._serve_chunk)
        router.serve("memory", self._serve_memory)

    async def fetch_next(self) -> None:
        """Waits for a version that is newer than `whole`, and tries to get it."""
        base = self.whole
        request = msgpack.packb([base.manifest.id if base else b"", self._relays])
        reply = await self._router.call(self._publisher, "next", request, math.inf)
        fields, ticket, sources = msgpack.unpackb(reply)
        if not (manifest := Manifest(*fields)).layout and base is not None:
            manifest = manifest._replace(layout=base.manifest.layout)
        download = Download(manifest, ticket)
        self._tickets.append(ticket)
        if self.other is not None:
            download.take_over(self.other)
        self.hold(base, download)
        try:
            await first_of(self._fetch(download, sources), self._report_fetching(download))
        except _UnavailableError:
            pass
        finally:
            download.end()
            self.hold(base, None) if download.missing else self.hold(download, base)

    def hold(self, whole: Download | None, other: Download | None) -> None:
        for dropped in {self.whole, self.other} - {whole, other}:
            if dropped is not None:
                dropped.release()
        self.whole, self.other = whole, other
        self._changes.announce()

    async def _fetch(self, download: Download, sources: list[tuple[str, bytes]]) -> None:
        self._avoided = {each: end for each, end in self._avoided.items() if end > monotonic()}
        sources = [(source, ticket) for source, ticket in sources if source not in self._avoided]
        # All at once, or each that cannot be reached would add its own wait.
        watches = [asyncio.create_task(self._watch(source)) for source, _ in sources]
        try:
            for (source, ticket), watch in zip(sources, watches, strict=True):
                await self._take_from_relay(download, source, ticket, watch)
                if not download.missing:
                    return
        finally:
            await _cancel(watches)
        # The last resort, so that subscribers which cannot dial each other, as behind NAT, work.
        await self._take_chunks(download, self._publisher, download.manifest.id)

    async def _take_from_relay(
        self, download: Download, source: str, ticket: bytes, watch: Awaitable[None]
    ) -> None:
        is_local = host_of(source) == host_of(self._router.address)
        take = self._take_memory if is_local else self._take_chunks
        try:
            await first_of(take(download, source, ticket), watch)
        except (TransportError, _UnavailableError) as error:
            logger.info("%s passes over the relay %s: %r", self._router.address, source, error)
            if isinstance(error, TransportTimeoutError):
                self._avoided[source] = monotonic() + _AVOID_SECONDS

    async def _watch(self, relay: str) -> None:
        """Raises once it is silent. On a slow link, its answer may queue behind chunks."""
        while True:
            await asyncio.sleep(_PULSE_SECONDS)
            count = self.chunks_taken
            try:
                await self._router.ping(relay, timeout=_PING_SECONDS)
            except TransportTimeoutError:
                if count == self.chunks_taken:
                    raise

    async def _report_fetching(self, download: Download) -> None:
        """The publisher keeps a version for as long as it hears of it."""
        while True:
            await asyncio.sleep(_PULSE_SECONDS)
            with contextlib.suppress(TransportError):
                await self._router.call(self._publisher, "fetching", download.manifest.id, 1)

    async def _take_chunks(self, download: Download, source: str, ticket: bytes) -> None:
        async def take(indices: Iterator[int]) -> None:
            for index in indices:
                download.store(index, await self._take_chunk(download, source, ticket, index))
                self.chunks_taken += 1

        indices = iter(sorted(download.missing))
        takers = range(min(_CHUNKS_IN_FLIGHT, len(download.missing)))
        await _run_until(asyncio.FIRST_EXCEPTION, *(take(indices) for _ in takers))

    async def _take_chunk(self, download: Download, source: str, ticket: bytes, index: int) -> Any:
        """A chunk that fails its checksum is fetched again whole, and then from the next source."""
        manifest = download.manifest
        for base in (self.whole, None):
            request = msgpack.packb([ticket, base.manifest.id if base else b"", index])
            if (encoded := await self._router.call(source, "chunk", request, math.inf)) is None:
                raise _UnavailableError
            if (chunk := decode(encoded, index, manifest, base)) is not None:
                if base is not None and isinstance(encoded, list):
                    self._recent.append(((download.ticket, base.manifest.id, index), encoded))
                return chunk
            text = f"part of version {manifest.version} from {source} failed its checksum"
            logger.warning("%s", text)
        if source != self._publisher:
            raise _UnavailableError
        raise KungFuError(
            f"{text}, twice. Let nothing write to the arrays while publish() copies them. "
            "If nothing does, check the memory of both hosts."
        )

    async def _take_memory(self, download: Download, source: str, ticket: bytes) -> None:
        with contextlib.closing(await self._router.open_lane(source, ticket.hex())) as lane:
            if not await self._router.call(source, "memory", ticket, math.inf):
                raise _UnavailableError
            if not (descriptors := socket.recv_fds(lane.socket, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]):
                raise _UnavailableError
            download.adopt(descriptors[0])

    async def _serve_chunk(self, subscriber: str, request: bytes) -> Any:
        ticket, base_id, index = msgpack.unpackb(request)
        if (download := await self._find(ticket)) is None or not await download.wait_for(index):
            return None
        if changes := dict(self._recent).get((ticket, base_id, index)):
            return changes
        held = [each for each in (self.whole, self.other) if each and not each.missing]
        return download.encode(index, next((x for x in held if x.manifest.id == base_id), None))

    async def _serve_memory(self, subscriber: str, ticket: bytes) -> bool:
        with contextlib.closing(await self._router.accept_lane(subscriber, ticket.hex())) as lane:
            download = await self._find(ticket) if lane.is_local else None
            if download is None or not await download.wait_for(None):
                return False
            download.is_shared = True
            socket.send_fds(lane.socket, [b"\0"], [download.descriptor])
            return True

    async def _find(self, ticket: bytes) -> Download | None:
        """Waits a little, since the next in the chain may have heard from the publisher first."""
        deadline = Deadline(_PING_SECONDS)
        while ticket not in self._tickets and deadline.time_left:
            await self._changes.wait(deadline.time_left)
        return next((x for x in (self.whole, self.other) if x and x.ticket == ticket), None)


async def first_of(*awaitables: Awaitable[None]) -> None:
    await _run_until(asyncio.FIRST_COMPLETED, *awaitables)


async def _run_until(condition: str, *awaitables: Awaitable[None]) -> None:
    """Runs them side by side, cancels what is left, and raises the first error."""
    if not (tasks := [asyncio.ensure_future(each) for each in awaitables]):
        return
    try:
        await asyncio.wait(tasks, return_when=condition)
    finally:
        outcomes = await _cancel(tasks)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome


async def _cancel(tasks: list[asyncio.Task[None]]) -> list[BaseException | None]:
    for task in tasks:
        task.cancel()
    return await asyncio.gather(*tasks, return_exceptions=True)
