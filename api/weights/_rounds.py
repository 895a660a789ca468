"""The publisher's decisions: which version a subscriber takes next, and from whom. Free of I/O.

The subscribers that take one version form a *round*. Its hosts form a chain, in which each passes
on every chunk as it comes, so the publisher sends one copy:

    publisher --> first of host A --> first of host B --> ...
                    '--> the others of A, which map its memory

In a tree, a relay with two readers would halve the speed of each.

A subscriber reads only from those placed before it, so none can wait for another in a circle. Those
on the publisher's own host stay out of the chain, which would otherwise leave that host twice.
"""

import os
from dataclasses import dataclass, field
from time import monotonic

from kungfu.transport import host_of
from kungfu.transport.addresses import is_loopback
from kungfu.weights._chunks import Snapshot, is_older

# The newest, and those of the rounds. Bases fill what is left. With three older versions on their
# way to slow subscribers, others wait for one of those rounds to end.
_MOST_KEPT = 4
# A round of which nothing is heard for this long may be frozen, and gives way to a new one.
IDLE_SECONDS = 5.0
_MOST_SOURCES = 3


@dataclass(eq=False)
class Place:
    """A subscriber's place in a round. Those after it ask it for chunks by its ticket."""

    subscriber: str
    relays: bool
    ticket: bytes = field(default_factory=lambda: os.urandom(8))


@dataclass(eq=False)
class Round:
    snapshot: Snapshot
    places: dict[str, Place] = field(default_factory=dict)  # in order, finished ones too
    fetching: set[str] = field(default_factory=set)
    heard_at: float = field(default_factory=monotonic)

    @property
    def is_active(self) -> bool:
        return bool(self.fetching) and monotonic() - self.heard_at < IDLE_SECONDS


class Rounds:
    def __init__(self, host: str) -> None:
        self._host = host  # the publisher's
        self.rounds: dict[bytes, Round] = {}  # by version's id, oldest first
        self.newest: Round | None = None
        self.held: dict[str, bytes] = {}  # the id of the version that each subscriber has
        # The id of the last round to begin, on this host (True) and on the others.
        self._latest = {True: b"", False: b""}

    def add(self, snapshot: Snapshot) -> None:
        self.rounds[snapshot.manifest.id] = self.newest = Round(snapshot)

    def note_held(self, subscriber: str, held: bytes) -> None:
        self.held[subscriber] = held
        for version, each in self.rounds.items():
            if version != held and subscriber in each.fetching:
                del each.places[subscriber]
            each.fetching.discard(subscriber)

    def remove(self, subscriber: str) -> None:
        self.held.pop(subscriber, None)
        for each in self.rounds.values():
            each.places.pop(subscriber, None)
            each.fetching.discard(subscriber)

    def choose(self, subscriber: str) -> Round | None:
        """The round to join, or None to wait.

        One that is under way goes before a newer version. Otherwise, if versions came faster than
        they travel, each subscriber would take its own.
        """
        newer = [each for its, each in self.rounds.items() if is_older(self.held[subscriber], its)]
        latest = self.rounds.get(self._latest[self._is_here(subscriber)])
        if latest in newer and latest and latest.is_active:
            return latest
        if newer and sum(each.is_active for each in self.rounds.values()) < _MOST_KEPT - 1:
            return self.newest
        return next((each for each in reversed(newer) if each.is_active), None)

    def place(self, subscriber: str, joined: Round, *, relays: bool) -> tuple[Place, list[Place]]:
        """Returns its place, and the places to read from, best first."""
        host, is_here = host_of(subscriber), self._is_here(subscriber)
        others = [each for each in joined.places.values() if each.subscriber != subscriber]
        local = [each for each in others if host_of(each.subscriber) == host]
        firsts: dict[str, Place] = {}
        for each in others[: others.index(local[0])] if local else others:
            if each.relays and not is_here:
                firsts.setdefault(host_of(each.subscriber), each)
        joined.places[subscriber] = place = Place(subscriber, relays and not is_here)
        joined.fetching.add(subscriber)
        joined.heard_at = monotonic()
        if joined is self.newest:
            self._latest[is_here] = joined.snapshot.manifest.id
        return place, local[::-1][:_MOST_SOURCES] + list(firsts.values())[::-1][:_MOST_SOURCES]

    def evict(self) -> list[Snapshot]:
        """Drops the versions that nobody needs, and those past the limit. Returns them."""
        bases = set(self.held.values())

        def need(each: Round) -> tuple[bool, ...]:
            is_base = each.snapshot.manifest.id in bases
            return each is self.newest, each.is_active, is_base, bool(each.fetching)

        needed = [each for each in self.rounds.values() if any(need(each))]
        kept = sorted(needed, key=need)[-_MOST_KEPT:]
        dropped = [version for version, each in self.rounds.items() if each not in kept]
        return [self.rounds.pop(version).snapshot for version in dropped]

    def _is_here(self, subscriber: str) -> bool:
        host = host_of(subscriber)
        return host == self._host or (is_loopback(host) and not is_loopback(self._host))
