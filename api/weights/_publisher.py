"""The trainer's end: keeps copies of its versions, and tells subscribers where to get them."""

import asyncio
import logging
import operator
import secrets
from collections import deque
from collections.abc import Mapping
from itertools import count
from time import monotonic
from typing import Any, TypeVar

import msgpack
import numpy as np
from numpy.typing import NDArray

from kungfu.transport import host_of
from kungfu.transport.arguments import check_seconds
from kungfu.transport.timers import Deadline
from kungfu.weights._chunks import Manifest, Snapshot
from kungfu.weights._endpoint import Endpoint
from kungfu.weights._layout import copy_and_sum, lay_out, padded_size
from kungfu.weights._rounds import IDLE_SECONDS, Rounds

logger = logging.getLogger("kungfu")

T = TypeVar("T")

_LOOK_SECONDS = 0.5


class Publisher(Endpoint):
    """Offers versions of a state dict at `address`. The options are those of `Router`.

    It usually holds 2 copies, and at most 6 plus 32 MiB for each subscriber that reads from it.
    """

    def __init__(self, address: str = "127.0.0.1:0", **options: Any) -> None:
        self._version = 0
        self._ids, self._published_at = count(secrets.randbits(64) << 64), 0.0
        # The first use of new memory costs several copies.
        self._spare: deque[NDArray[np.uint8]] = deque(maxlen=1)
        # Until the loop has had its turn, which `publish` does not wait for.
        self._pending: deque[Snapshot] = deque(maxlen=1)
        super().__init__(address, options)
        self.address = self._router.address

    @property
    def subscribers(self) -> int:
        """How many are connected."""
        return len(self._rounds.held)

    def publish(self, state_dict: Mapping[str, Any], version: int | None = None) -> int:
        """Copies the arrays, and returns `version`, by default one more than the last."""
        layout, views = lay_out(state_dict)
        if not (size := sum(map(padded_size, views))):
            raise ValueError("this state dict holds no values, so there is nothing to publish")
        self._refuse_if_unusable()  # In a forked child, the lock may be held for good.
        with self._lock:
            version = _check_version(self._version + 1 if version is None else version)
            data = _pop(self._spare)
            if data is None or len(data) != size:
                data = np.empty(size, np.uint8)
            manifest = Manifest(b"", version, size, layout, copy_and_sum(views, data))
            self._refuse_if_unusable()
            self._pending.append(Snapshot(manifest, data))
            self._thread.loop.call_soon_threadsafe(self._accept)
            self._version = version
        return version

    def close(self, timeout: float = 30) -> None:
        """Gives subscribers up to `timeout` to take the newest version, and closes."""
        deadline = Deadline(check_seconds(timeout, "timeout="))
        try:
            if self._is_usable:
                self._run(self._drain, deadline)
        finally:
            self._stop()
            self._rounds = Rounds("")
            self._spare.clear()

    def __exit__(self, *exception: object) -> None:
        self.close() if exception[0] is None else self.close(0)

    async def _start(self) -> None:
        self._router.serve("next", self._next)
        self._router.serve("chunk", self._chunk)
        self._router.serve("fetching", self._note_fetching)
        self._router.serve("newest", self._newest)
        self._router.on_peer(self._on_peer)
        await super()._start()
        self._rounds = Rounds(host_of(self._router.address))

    def _accept(self) -> None:
        if (snapshot := _pop(self._pending)) is not None:
            snapshot.manifest = snapshot.manifest._replace(id=next(self._ids).to_bytes(16))
            self._rounds.add(snapshot)
            self._published_at = monotonic()
            self._tidy()

    async def _drain(self, deadline: Deadline) -> None:
        rounds = self._rounds
        while rounds.newest is not None and deadline.timeout:
            newest = rounds.newest.snapshot.manifest
            if not (late := [each for each, held in rounds.held.items() if held != newest.id]):
                return
            heard_at = max(self._published_at, *(each.heard_at for each in rounds.rounds.values()))
            if monotonic() - heard_at > IDLE_SECONDS or not deadline.time_left:
                text = "the publisher closes before %d subscribers, such as %s, have version %d"
                return logger.warning(text, len(late), late[0], newest.version)
            await self._changes.wait(min(_LOOK_SECONDS, deadline.time_left))

    def _tidy(self) -> None:
        self._spare.extend(snapshot.data for snapshot in self._rounds.evict())
        self._changes.announce()

    def _on_peer(self, subscriber: str, event: str) -> None:
        if event != "joined":
            self._rounds.remove(subscriber)
            self._tidy()

    async def _next(self, subscriber: str, request: bytes) -> bytes:
        """Waits for a version newer than the one that it holds."""
        held, relays = msgpack.unpackb(request)
        self._rounds.note_held(subscriber, held)
        self._tidy()
        while (joined := self._rounds.choose(subscriber)) is None:
            await self._changes.wait(IDLE_SECONDS)
            if not relays:
                await asyncio.sleep(0)  # Placed before the others, it would cost a copy of its own.
        place, sources = self._rounds.place(subscriber, joined, relays=relays)
        manifest, base = joined.snapshot.manifest, self._rounds.rounds.get(held)
        if base is not None and base.snapshot.manifest.layout == manifest.layout:
            manifest = manifest._replace(layout=b"")
        places = [(str(each.subscriber), each.ticket) for each in sources]
        return bytes(msgpack.packb([manifest, place.ticket, places]))

    def _chunk(self, subscriber: str, request: bytes) -> Any:
        """None if the version is no longer kept."""
        version, base_version, index = msgpack.unpackb(request)
        if (found := self._rounds.rounds.get(version)) is None:
            return None
        found.heard_at, base = monotonic(), self._rounds.rounds.get(base_version)
        # A copy, since a later version may take over the memory before this has been sent.
        return found.snapshot.encode(index, base.snapshot if base else None).copy()

    def _note_fetching(self, subscriber: str, version: bytes) -> None:
        if (found := self._rounds.rounds.get(version)) is not None:
            found.heard_at = monotonic()

    def _newest(self, subscriber: str, request: None) -> bytes:
        self._accept()
        return self._rounds.newest.snapshot.manifest.id if self._rounds.newest else b""


def _pop(slot: deque[T]) -> T | None:
    """For either thread."""
    try:
        return slot.pop()
    except IndexError:
        return None


def _check_version(version: Any) -> int:
    try:
        number = operator.index(version)
    except TypeError:
        raise TypeError(f"version= is an integer, such as the step, not {version!r}") from None
    if not -(1 << 63) <= number < 1 << 63:
        raise ValueError(f"version= must fit 64 bits, which {number} does not")
    return number
