"""The engine's lanes: one to each rank that its programs use, dialled by the lower of the two.

They carry ballots and the bytes of plans, with no frames. All ranks run calls in one order, so each
knows what comes next, and nothing can arrive unclaimed.
"""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from kungfu.collective.membership import Membership
from kungfu.native import lib
from kungfu.native.limits import OUT_OF_DESCRIPTORS
from kungfu.transport import Lane, TransportError
from kungfu.transport.routing import open_resumable_lane


class Lanes:
    """Dials or accepts each lane on the loop, and attaches it to the C engine."""

    def __init__(
        self,
        native: Any,
        membership: Membership,
        name: str,
        timeout: float,
        on_failure: Callable[[int, str], None],
    ) -> None:
        self._router = router = membership.router
        self._addresses, self._rank = membership.addresses, membership.rank
        self._native, self._name, self._on_failure = native, name, on_failure
        self._open = partial(open_resumable_lane, router, rings=True, timeout=timeout)
        self._loop = asyncio.get_running_loop()
        self._ranks = {address: rank for rank, address in enumerate(self._addresses)}
        self.by_rank: dict[int, Lane] = {}
        self._dials: dict[int, asyncio.Task[None]] = {}
        self._is_closed = False
        self.needed: set[int] = set()
        router.on_lane(name, self._adopt)

    def need(self, peers: Iterable[int]) -> None:
        """Asks for lanes, from any thread. The engine waits for one that is not there yet."""
        peers = set(peers)
        self.needed |= peers
        if not self._is_closed:
            self._loop.call_soon_threadsafe(self._dial_all, peers)

    def unconnected(self) -> set[int]:
        """The ranks whose lanes are needed but not there yet. For any thread."""
        return {peer for peer in tuple(self.needed) if peer not in self.by_rank}

    async def finish(self, timeout: float) -> None:
        """Delivers what was written, and closes the lanes. The engine must be closed."""
        self._is_closed = True
        self._router.on_lane(self._name, None)
        for dial in self._dials.values():
            dial.cancel()
        endings = [lane.finish(timeout) for lane in self.by_rank.values()]
        await asyncio.gather(*self._dials.values(), *endings, return_exceptions=True)

    def _dial_all(self, peers: set[int]) -> None:
        for peer in peers:
            if peer > self._rank and peer not in self._dials and not self._is_closed:
                self._dials[peer] = self._loop.create_task(self._dial(peer))

    async def _dial(self, peer: int) -> None:
        try:
            self._adopt(await self._open(self._addresses[peer], self._name))
        except TransportError as error:
            if getattr(error.__cause__, "errno", None) in OUT_OF_DESCRIPTORS:
                self._on_failure(self._rank, f"could not reach rank {peer}: {error}")
            else:
                self._on_failure(peer, f"rank {self._rank} cannot reach it: {error}")

    def _adopt(self, lane: Lane) -> None:
        peer = self._ranks.get(lane.peer)
        if peer is None or peer in self.by_rank or self._is_closed:
            return lane.close()
        self.by_rank[peer] = lane
        attach = partial(lib.kf_engine_attach, self._native, peer, lane.link)
        # Attaching wakes the driver, which must look again after a break and after a resume.
        lane.stream.watch(0, attach)
        attach()
