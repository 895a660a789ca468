"""Pair averaging (AD-PSGD): w = (w + a random peer's w) / 2, then apply g.

Each rank saves its model after every step, and pulls a peer's in the background. No step waits.
A model that takes several steps to arrive is averaged with the weights that this rank had when it
asked. Averaging it with the present ones would undo half of the steps made since.

A peer that has saved nothing new is skipped. Otherwise one that pauses, to evaluate say, would
pull the others back to its old model for as long as it did.
"""

import logging
import random
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from weakref import WeakKeyDictionary

import numpy as np

from kungfu._core import Flat, Group, Handle, core_of, session_of
from kungfu.algorithms._algorithm import Algorithm
from kungfu.collective import CollectiveTimeoutError, MismatchError, NotSavedError, PeerLostError
from kungfu.collective.arguments import check_name, check_rank
from kungfu.collective.operations import hash_text
from kungfu.collective.p2p import PeerCalls

logger = logging.getLogger("kungfu")

# A peer is set aside as slow once it has taken this long, and several times as long as is usual.
_MIN_TIMEOUT_SECONDS = 0.25
_TIMEOUT_IN_FETCHES = 4
_unnamed_counts: WeakKeyDictionary[Group, int] = WeakKeyDictionary()


@dataclass
class _Fetch:
    """A request for a peer's model."""

    peer: int
    call: Handle[Flat | None]
    started: float
    weights_at_request: Flat | None = None  # Our weights then, once they have moved on.


class PairAveraging(Algorithm):
    """Averages with a random peer's model. A slow, frozen, finished or lost peer stalls nobody.

    `choose_peer(step)` replaces the random choice, and may return None for no exchange. Without
    `prefetch`, each step waits for its peer's model, new or not. `name` is the key in the store.
    """

    needs_weights_before = needs_weights_after = True

    def __init__(
        self,
        *,
        name: str | None = None,
        prefetch: bool = True,
        choose_peer: Callable[[int], int | None] | None = None,
        group: Group | None = None,
    ) -> None:
        super().__init__(group=group)
        if choose_peer is not None and not callable(choose_peer):
            raise TypeError(f"choose_peer must be a function of the step, not {choose_peer!r}")
        self.exchanges = 0  # How many peers' models this rank has averaged with.
        self._given_name = None if name is None else check_name(name)
        self._prefetches, self._choose_peer = bool(prefetch), choose_peer
        self._random = random.Random()  # Not the user's, who may have seeded all ranks alike.
        self._fetch: _Fetch | None = None
        self.slow_peers: dict[int, _Fetch] = {}  # Each with the request that it has to answer.
        self._usual_seconds = 0.0
        self._saves = 0
        self._spare: list[Flat] = []

    def _start_in(self, group: Group) -> None:
        # No collective, for which a rank would have to wait.
        self._fetch, self.slow_peers, self._has_saved = None, {}, False
        if self._given_name is None:
            # By order of first use, which is the same on joiners as on survivors.
            _unnamed_counts[group] = _unnamed_counts.get(group, 0) + 1
        self._name = self._given_name or f"kungfu/pair averaging/{_unnamed_counts[group]}"
        self._count_name = f"kungfu/saves/{hash_text(self._name):x}"
        self._place = self._identity.creation_order()
        self._places_seen: dict[int, list[int]] = {}
        self._saves_seen: dict[int, int] = {}
        self.peers = [rank for rank in range(group.size()) if rank != group.rank()]

    def _update_before(self, group: Group, weights: Flat) -> None:
        if not self._has_saved:
            self._save(group, weights)
        if not self._prefetches:
            self._start_fetch(group, weights, self.step)
        if (fetch := self._fetch) is None:
            return
        if fetch.call.done() or not self._prefetches:
            self._fetch = None
            if (theirs := self._result(fetch)) is not None:
                if self._given_name is None:
                    self._identity.check([self._place, self._places_seen[fetch.peer]])
                theirs -= weights if fetch.weights_at_request is None else fetch.weights_at_request
                theirs *= 0.5
                weights += theirs
                self.exchanges += 1
                self._spare = [theirs]
        elif monotonic() - fetch.started > self.fetch_timeout():
            self._give_up_fetch()
        elif fetch.weights_at_request is None:
            fetch.weights_at_request = self._scratch_like(weights)
            fetch.weights_at_request[:] = weights

    def _update_after(self, group: Group, weights: Flat) -> None:
        self._save(group, weights)
        if self._prefetches and self._fetch is None:
            self._start_fetch(group, weights, self.step + 1)

    def _save(self, group: Group, weights: Flat) -> None:
        if group.size() > 1:
            self._saves += 1
            group.save(self._name, weights)
            group.save(self._count_name, np.array([self._saves, *self._place]))
        self._has_saved = True

    def _start_fetch(self, group: Group, like: Flat, step: int) -> None:
        for late in [fetch for fetch in self.slow_peers.values() if fetch.call.done()]:
            del self.slow_peers[late.peer]
            self._result(late)
        if (peer := self._pick(group, step)) is None:
            return
        out = self._spare.pop() if self._spare else None
        if out is None or (out.shape, out.dtype) != (like.shape, like.dtype):
            out = np.empty(like.shape, like.dtype)
        # Not through the group, which would tell the launcher that a lost peer made us fail.
        pull = self._pull(core_of(group).peer_calls, peer, out)
        self._fetch = _Fetch(peer, session_of(group).thread.start(pull), monotonic())

    async def _pull(self, calls: PeerCalls, peer: int, out: Flat) -> Flat | None:
        started, seen = monotonic(), self._saves_seen
        if self._prefetches or peer not in seen:
            counts = await calls.request(peer, self._count_name).run_on_loop()
            saves, *self._places_seen[peer] = counts.tolist()
            if saves == seen.get(peer):
                return None
            seen[peer] = saves
        await calls.request(peer, self._name, out=out).run_on_loop()
        # Bounded, so that one peer's long freeze does not become what is usual.
        self._usual_seconds = min(monotonic() - started, self.fetch_timeout())
        return out

    def _pick(self, group: Group, step: int) -> int | None:
        free = [peer for peer in self.peers if peer not in self.slow_peers]
        if self._choose_peer is None:
            return self._random.choice(free) if free else None
        if (peer := self._choose_peer(step)) is not None:
            peer = check_rank(peer, group.size(), "the result of choose_peer")
        return peer if peer in free else None

    def _result(self, fetch: _Fetch) -> Flat | None:
        try:
            return fetch.call.wait()
        except (NotSavedError, CollectiveTimeoutError):  # It has not begun, or is still frozen.
            pass
        except PeerLostError as error:
            self.peers.remove(fetch.peer)
            logger.info("pair averaging goes on without rank %d: %s", fetch.peer, error)
        except MismatchError as error:
            if self.exchanges:  # One of us has unfrozen layers, and the other has yet to.
                return None
            raise MismatchError(
                f"Pair averaging needs the same parameters on every rank, but rank {fetch.peer}'s "
                "differ in size or dtype from this rank's."
            ) from error
        return None

    def fetch_timeout(self) -> float:
        """The seconds after which a peer that has not answered is set aside as slow."""
        # It doubles for each slow peer, in case the cause is our own thin link.
        usual = max(_MIN_TIMEOUT_SECONDS, _TIMEOUT_IN_FETCHES * self._usual_seconds)
        return usual * float(1 << min(len(self.slow_peers), 16))

    def _give_up_fetch(self) -> None:
        """Sets the peer aside until it has answered. That answer will be too old to use."""
        if self._fetch is not None:
            self.slow_peers[self._fetch.peer], self._fetch = self._fetch, None

    def drop_exchanges(self) -> None:
        self._give_up_fetch()
        self._has_saved = False
