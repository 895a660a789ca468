"""An inference worker's end: fetches in the background, and fills a state dict when asked."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Mapping
from typing import Any

from kungfu.transport import (
    PeerGoneError,
    TransportError,
    TransportTimeoutError,
    host_of,
    join_address,
)
from kungfu.transport.addresses import source_address, try_resolve
from kungfu.transport.arguments import check_timeout
from kungfu.transport.timers import Deadline
from kungfu.weights._chunks import Snapshot, is_older
from kungfu.weights._endpoint import Endpoint
from kungfu.weights._fetcher import Fetcher, first_of
from kungfu.weights._filling import prepare_fill
from kungfu.weights._layout import check_mapping

logger = logging.getLogger("kungfu")

_RETRY_SECONDS = 0.25
# A publisher of which nothing is heard for this long is not waited for, if a version is here.
_SILENT_SECONDS = 5.0
# Until a warning says that it cannot be reached.
_DIAL_SECONDS = 30.0


class Subscriber(Endpoint):
    """Follows the publisher at `publisher`. The options are those of `Router`.

    `address` is where other subscribers reach this one. With `relay=False`, no other host does.
    Pass that on a slow link, since a relay slows those that read from it.

    A host's subscribers usually share 2 copies. One that has fallen behind holds at most 3.
    """

    def __init__(
        self, publisher: str, *, address: str | None = None, relay: bool = True, **options: Any
    ) -> None:
        self.publisher, self._relays = publisher, bool(relay)
        self.version: int | None = None
        self._taken = b""
        self._following: asyncio.Task[None] | None = None
        self._failure: Exception | None = None
        routes = map(source_address, try_resolve(host_of(publisher), options.get("family", 0)))
        super().__init__(address or join_address(next(filter(None, routes), "0.0.0.0"), 0), options)

    def update(self, state_dict: Mapping[str, Any], timeout: float | None = None) -> int:
        """Waits for a version that it has not given yet, fills the arrays, and returns its number.

        It is at least the one that was the newest at the call, unless that would take too long.
        """
        check_mapping(state_dict)
        deadline = Deadline(check_timeout(timeout, self._router.timeout))
        while True:
            self._run(self._wait, deadline)
            if (version := self.poll(state_dict)) is not None:
                return version

    def poll(self, state_dict: Mapping[str, Any]) -> int | None:
        """As `update`, but takes what has arrived. With nothing new, it returns None at once."""
        check_mapping(state_dict)
        if (snapshot := self._run(self._look)) is None:
            return None
        fill, manifest = prepare_fill(state_dict, snapshot), snapshot.manifest

        def take() -> int:
            fill()
            self._taken, self.version = manifest.id, manifest.version
            return manifest.version

        try:
            return take()
        except BaseException:
            take()  # Ctrl-C must not leave parts of two versions.
            raise

    async def _start(self) -> None:
        self._fetcher = Fetcher(self._router, self.publisher, self._changes, relays=self._relays)
        await super()._start()
        self._following = asyncio.create_task(self._follow())

    async def _finish(self) -> None:
        if self._following is not None:
            self._following.cancel()
            await asyncio.wait([self._following])
        await super()._finish()
        self._fetcher.hold(None, None)

    async def _follow(self) -> None:
        while True:
            try:
                await self._router.ping(self.publisher, timeout=_DIAL_SECONDS)
                while True:
                    await self._fetcher.fetch_next()
                    self._failure = None
            except Exception as error:
                if type(error) is not type(self._failure):
                    logger.warning("cannot get weights from %s: %s", self.publisher, error)
                self._failure = error
                self._changes.announce()
                await asyncio.sleep(_RETRY_SECONDS)

    @property
    def _untaken(self) -> bytes | None:
        """The id of a version that is here, and has not been given."""
        whole = self._fetcher.whole
        return whole.manifest.id if whole and whole.manifest.id != self._taken else None

    async def _look(self) -> Snapshot | None:
        """The version, with memory that stays valid when the fetcher moves on."""
        whole = self._fetcher.whole
        return Snapshot(whole.manifest, whole.data) if whole and self._untaken else None

    def _has(self, wanted: bytes) -> bool:
        """Whether that version or a later one is here, and has not been given."""
        return (found := self._untaken) is not None and not (wanted and is_older(found, wanted))

    async def _wait(self, deadline: Deadline) -> None:
        while True:
            try:
                newest = await self._ask_newest(deadline)
                await first_of(self._wait_for(newest, deadline), self._watch_publisher(newest))
                if self._has(newest):
                    return
            except Exception as error:
                is_news = error is self._failure and isinstance(error, TransportError)
                if is_news and deadline.time_left:
                    continue  # Asking again shows whether another publisher has taken over.
                if self._untaken is None:
                    raise
                return

    async def _ask_newest(self, deadline: Deadline) -> bytes:
        """The answer may queue behind chunks, so a publisher is silent only if none comes."""
        while True:
            count, seconds = self._fetcher.chunks_taken, min(deadline.time_left, _SILENT_SECONDS)
            try:
                return bytes(await self._router.call(self.publisher, "newest", None, seconds))
            except TransportTimeoutError as error:
                is_silent = count == self._fetcher.chunks_taken
                if not deadline.time_left or (is_silent and self._untaken):
                    raise self._timeout_error(deadline, f"It has not answered: {error}") from error

    async def _watch_publisher(self, newest: bytes) -> None:
        """Returns once another has taken over, whose versions cannot be compared with `newest`."""
        answer = newest
        while answer[:8] == newest[:8]:
            await asyncio.sleep(_RETRY_SECONDS)
            # Without a publisher, a relay may still give the version. If not, the fetcher fails.
            with contextlib.suppress(PeerGoneError):
                answer = await self._ask_newest(Deadline(math.inf))

    async def _wait_for(self, newest: bytes, deadline: Deadline) -> None:
        earlier_failure = self._failure
        while not self._has(newest):
            if self._failure is not None and self._failure is not earlier_failure:
                raise self._failure
            if not deadline.time_left:
                since = f" since {self.version}" * (self.version is not None)
                raise self._timeout_error(deadline, f"It has published none{since}.")
            await self._changes.wait(deadline.time_left)

    def _timeout_error(self, deadline: Deadline, status: str) -> Exception:
        if (download := self._fetcher.other) is not None and download.missing:
            share = 1 - len(download.missing) / len(download.manifest.checksums)
            status = f"{share:.0%} of version {download.manifest.version} has arrived."
        text = f"no new version came from {self.publisher} within {deadline.timeout:g} s. {status}"
        return TransportTimeoutError(text)
