"""The control connections on which a group's ranks join, say goodbye and relay losses.

Each rank connects to those 1, 2, 4, ... places before and after it, and to its host's first rank.
News is flooded to all of them, so it gets round a frozen or busy rank. The kernel tells of a death:
there are no heartbeats. A message is a msgpack array that begins with a `_Notice`.

Everything here runs on the router's loop, except where it says otherwise.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import partial
from typing import Any, get_args

import msgpack

from kungfu.collective.membership._causes import Cause, CauseKind, LastCalls, explain_stop
from kungfu.collective.membership._connection import ControlConnection
from kungfu.native.formatting import name_ranks
from kungfu.transport import Lane, Router, TransportError
from kungfu.transport.routing import open_resumable_lane, raise_for_other_release

_QUERIES_KEPT = 256
_WORD = 2**64
# Ranks that wait for the same call ask at about the same time. They share answers this fresh.
_FRESH_SECONDS = 0.25
# A rank may leave just after its part in forming a subgroup, which is then on its way to us.
_LEAVER_SECONDS = 0.7


class _Notice(IntEnum):
    JOIN_STEP = 0
    CAUSE = 1
    QUERY = 2  # Who has made this call?
    ANSWER = 3
    LEAVING = 4


class Membership:
    """One rank's control connections, and what it has heard on them about the other ranks."""

    def __init__(self, router: Router, addresses: list[str], rank: int, name: str) -> None:
        self.rank, self.size = rank, len(addresses)
        # Appended to from any thread.
        self.history: list[tuple[float, Cause]] = []
        self.on_cause: Callable[[Cause], None] = lambda cause: None
        # Ranks that are about to leave, and when we heard.
        self.leaving: dict[int, tuple[float, LastCalls]] = {}
        self.on_leaving: Callable[[], None] = lambda: None
        self.has_call: Callable[[int], bool] = lambda key: False
        self.router, self.addresses, self._name = router, addresses, name
        self._distances = [1 << bit for bit in range((self.size - 1).bit_length())]
        self._connections: dict[int, ControlConnection] = {}
        self._heard: set[tuple[str, int]] = set()
        self._steps: defaultdict[int, list[Any]] = defaultdict(list)
        self._news = asyncio.Event()
        self.waiting_for: set[int] = set()
        self._answers: dict[tuple[int, int], set[int]] = {}
        self._last_query = (0.0, 0, 0)  # when, key, number

    @property
    def round_trip(self) -> float:
        """The longest to a neighbour, in seconds."""
        return max((each.round_trip for each in self._connections.values()), default=0)

    async def join(self, timeout: float) -> None:
        """Connects to this rank's neighbours."""
        steps = (distance * sign for distance in self._distances for sign in (1, -1))
        await self.connect({(self.rank + step) % self.size for step in steps}, timeout)

    async def connect(self, peers: Iterable[int], timeout: float) -> None:
        """Makes neighbours of these ranks, which must do the same."""
        if not (neighbours := set(peers) - self._connections.keys()):
            return
        self.waiting_for = set(neighbours)
        router, name = self.router, f"{self._name}/membership"
        ranks = {self.addresses[rank]: rank for rank in neighbours}

        def adopt(lane: Lane) -> None:
            peer = ranks.get(lane.peer)
            # One that has ended already is from an earlier attempt to join, which timed out.
            if peer is None or peer in self._connections or lane.stream.has_ended():
                return lane.close()
            self._connections[peer] = ControlConnection(
                lane, partial(self._receive, peer), partial(self._end, peer)
            )
            self.waiting_for.discard(peer)
            for _, cause in self.history:
                self._connections[peer].send(msgpack.packb([_Notice.CAUSE, *cause]))
            self._news.set()

        async def dial(peer: int) -> None:
            address = self.addresses[peer]
            try:
                adopt(await open_resumable_lane(router, address, name, timeout=timeout))
            except TransportError as error:
                error.add_note(f"That address is rank {peer} of the group {self._name!r}.")
                # An elastic job goes on without them.
                error.ranks = tuple(sorted(each for each in self.waiting_for if each >= peer))
                failures.append(error)
                self._news.set()

        async def expect_dials() -> None:
            try:
                await raise_for_other_release(router, ranks)
            except TransportError as error:
                failures.append(error)
                self._news.set()

        failures: list[TransportError] = []
        router.on_lane(name, adopt)
        dials = [asyncio.create_task(dial(peer)) for peer in neighbours if peer > self.rank]
        dials.append(asyncio.create_task(expect_dials()))
        try:
            await self._until(lambda: bool(failures) or not self.waiting_for)
        finally:
            router.on_lane(name, None)
            for task in dials:
                task.cancel()
            await asyncio.gather(*dials, return_exceptions=True)
        if failures:
            raise failures[0]

    async def combine(self, values: list[Any], *merges: Callable[[Any, Any], Any]) -> list[Any]:
        """All-reduces `values` while joining, each by its own idempotent function."""
        for distance in self._distances:
            self.send_step((self.rank + distance) % self.size, values)
            source = (self.rank - distance) % self.size
            columns = zip(merges, values, await self.next_step(source), strict=True)
            values = [merge(ours, theirs) for merge, ours, theirs in columns]
        return values

    def send_step(self, peer: int, value: Any, descriptors: Sequence[int] = ()) -> None:
        """Sends a neighbour a step of joining. Raises OSError if the descriptors cannot go."""
        packed, connection = msgpack.packb([_Notice.JOIN_STEP, value]), self._connections[peer]
        connection.send_with(packed, descriptors) if descriptors else connection.send(packed)

    async def next_step(self, peer: int) -> Any:
        self.waiting_for = {peer}
        await self._until(partial(bool, self._steps[peer]))
        self.waiting_for = set()
        return self._steps[peer].pop(0)

    def take_descriptors(self, peer: int) -> list[int]:
        """Those that came with the neighbour's steps. The caller closes them."""
        connection = self._connections[peer]
        taken, connection.descriptors = connection.descriptors, []
        return taken

    async def unless_lost(self, task: asyncio.Task[Any], needed: Sequence[int]) -> Any:
        """Awaits a part of joining that needs other ranks, for as long as none has gone."""
        task.add_done_callback(lambda _: self._news.set())
        try:
            await self._until(task.done, needed)
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def describe_join(self, seconds: float) -> str:
        missing = self.waiting_for
        where = ", ".join(self.addresses[rank] for rank in sorted(missing)[:4])
        waiting = f", waiting for {name_ranks(missing)} ({where})" if missing else ""
        return (
            f"The group {self._name!r} has not formed after {seconds:g} s{waiting}. Every rank "
            "must connect with the same name and addresses, and be able to reach the others."
        )

    def announce(self, cause: Cause, *, origin: int | None = None) -> None:
        """Records news and passes it on, once. `origin` is the neighbour that it came from."""
        if (cause.kind, cause.rank) in self._heard:
            return
        self._heard.add((cause.kind, cause.rank))
        self.history.append((time.monotonic(), cause))
        self._flood([_Notice.CAUSE, *cause], origin)
        self._news.set()
        self.on_cause(cause)

    def announce_leaving(self, rank: int, calls: LastCalls, origin: int | None = None) -> None:
        """Spreads the news that `rank` makes no more calls, and waits for its open ones."""
        if rank not in self.leaving:
            self.leaving[rank] = time.monotonic(), calls
            self._flood([_Notice.LEAVING, rank, *calls], origin)
            self.on_leaving()

    def query_number(self, key: int) -> int:
        """The number to pass to `ask_who_called` and `missing_ranks`. For any thread."""
        when, last_key, number = self._last_query
        is_fresh = key == last_key and time.monotonic() - when < _FRESH_SECONDS
        return number if is_fresh else number + 1

    def ask_who_called(self, key: int, number: int, origin: int | None = None) -> None:
        """Asks who has made the call with this key."""
        if (key, number) in self._answers:
            return
        self._answers[key, number] = set()
        if number >= self._last_query[2]:
            self._last_query = time.monotonic(), key, number
        if len(self._answers) > _QUERIES_KEPT:
            del self._answers[next(iter(self._answers))]
        self._flood([_Notice.QUERY, key, number], origin)
        if self.has_call(key):
            self._note_answer(key, number, self.rank, None)

    def missing_ranks(self, key: int, number: int) -> set[int] | None:
        """Who has not answered the query, or None if there was none. For any thread."""
        answered = self._answers.get((key, number))
        return None if answered is None else set(range(self.size)) - {self.rank, *answered}

    async def leave(self, finished: int, timeout: float, *, is_victim: bool) -> None:
        self.announce(Cause("left", self.rank, finished, is_victim=is_victim))
        await asyncio.gather(
            *(connection.finish(timeout) for connection in self._connections.values())
        )

    async def _until(self, is_met: Callable[[], bool], needed: Sequence[int] = ()) -> None:
        """Raises if a rank fails, or one that is `needed` leaves."""
        while not is_met():
            fatal = [entry for entry in self.history if entry[1].kind != "left"]
            leavers = [entry for entry in self.history if entry[1].rank in needed]
            grace = leavers[0][0] + _LEAVER_SECONDS - time.monotonic() if leavers else None
            if fatal or (grace is not None and grace <= 0):
                raise explain_stop(
                    f"Joining the group {self._name!r}", self.rank, 0, fatal or leavers
                )
            self._news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    await self._news.wait()

    def _note_answer(self, key: int, number: int, rank: int, origin: int | None) -> None:
        answered = self._answers.get((key, number))
        if answered is not None and rank not in answered:
            answered.add(rank)
            self._flood([_Notice.ANSWER, key, number, rank], origin)

    def _flood(self, message: list[Any], origin: int | None) -> None:
        packed = msgpack.packb(message)
        for peer, connection in self._connections.items():
            if peer != origin and ("left", peer) not in self._heard:
                connection.send(packed)

    def _receive(self, peer: int, message: Any) -> bool:
        """Returns whether the message is well formed."""
        size = self.size
        match message:
            case [_Notice.JOIN_STEP, value]:
                self._steps[peer].append(value)
                self._news.set()
            case [_Notice.CAUSE, str(kind), rank, finished, str(), list(missing), bool()] if (
                kind in get_args(CauseKind)
                and _all_below(size, rank, *missing)
                and _all_below(_WORD, finished)
            ):
                self.announce(Cause(*message[1:]), origin=peer)
            case [_Notice.QUERY, key, int(number)] if _all_below(_WORD, key, number + 1):
                self.ask_who_called(key, number, peer)
            case [_Notice.ANSWER, int(key), int(number), rank] if _all_below(size, rank):
                self._note_answer(key, number, rank, peer)
            case [_Notice.LEAVING, rank, int(), int(), list()] if _all_below(size, rank):
                self.announce_leaving(rank, LastCalls(*message[2:]), peer)
            case _:
                return False
        return True

    def _end(self, peer: int, reason: str) -> None:
        # Nobody says goodbye to a rank that has left.
        if self._heard.isdisjoint([("left", peer), ("left", self.rank)]):
            self.announce(Cause("lost", peer, text=reason))


def _all_below(limit: int, *numbers: Any) -> bool:
    return all(type(number) is int and 0 <= number < limit for number in numbers)
