"""An inference worker's end: fetches in the background, and fills a state dict when asked."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

from kungfu.transport import TransportError, TransportTimeoutError, host_of, join_address
from kungfu.transport.addresses import source_address, try_resolve
from kungfu.transport.arguments import check_timeout
from kungfu.transport.timers import Deadline
from kungfu.weights._chunks import Snapshot, is_older
from kungfu.weights._endpoint import Endpoint
from kungfu.weights._fetcher import Fetcher
from kungfu.weights._layout import check_mapping, fill

logger = logging.getLogger("kungfu")

_RETRY_SECONDS = 0.25
# A publisher that takes longer to name its newest version is not waited for.
_ASK_SECONDS = 5.0


class Subscriber(Endpoint):
    """Follows the publisher at `publisher`. The options are those of `Router`.

    `address` is where other subscribers reach this one. With `relay=False`, no other host does.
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
        fill(state_dict, snapshot.manifest.layout, snapshot.data)
        self._taken, self.version = snapshot.manifest.id, snapshot.manifest.version
        return snapshot.manifest.version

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

    async def _wait(self, deadline: Deadline) -> None:
        while True:
            try:
                return await self._wait_for_newest(deadline)
            except Exception as error:
                is_news = error is self._failure and isinstance(error, TransportError)
                if is_news and deadline.time_left:
                    continue  # Asking again shows whether another publisher has taken over.
                if self._untaken is None:
                    raise
                return

    async def _wait_for_newest(self, deadline: Deadline) -> None:
        seconds, newest, silence = min(deadline.time_left, _ASK_SECONDS), b"", None
        try:
            newest = await self._router.call(self.publisher, "newest", None, seconds)
        except TransportTimeoutError as error:
            silence = error
        earlier_failure = self._failure
        while not (found := self._untaken) or (newest and is_older(found, newest)):
            if self._failure is not None and self._failure is not earlier_failure:
                raise self._failure
            if not deadline.time_left:
                raise TransportTimeoutError(
                    f"no new version came from {self.publisher} within {deadline.timeout:g} s. "
                    f"{self._status(silence)}"
                ) from silence
            await self._changes.wait(deadline.time_left)

    def _status(self, silence: Exception | None) -> str:
        if (download := self._fetcher.other) is not None and download.missing:
            share = 1 - len(download.missing) / len(download.manifest.checksums)
            return f"{share:.0%} of version {download.manifest.version} has arrived."
        if silence is not None:
            return f"It has not answered: {silence}"
        return "It has published none" + f" since {self.version}" * (self.version is not None) + "."
