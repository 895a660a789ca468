"""What a group's peer-to-peer calls share: who has left, and the calls that nobody is waiting for.

Every call ends: at its deadline, when its peer leaves, or when the group closes. Unlike a
collective's, its failure touches no other call.
"""

import asyncio
import logging
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Protocol

from kungfu.collective._errors import PeerLostError
from kungfu.collective.p2p._routes import Route, Routes
from kungfu.native import Transfer
from kungfu.native.formatting import name_ranks
from kungfu.transport import PeerGoneError
from kungfu.transport.routing import error_for, yield_counter

logger = logging.getLogger("kungfu")

# What a rank sent before it left may still be on its way.
_LEAVER_SECONDS = 2.0
# After so many checks, the loop gets a turn.
_CHECKS_PER_TURN = 256
_SWEEP_SECONDS = 0.05
# Sweeps come more seldom when there are many calls, so that they take a fixed share of the time.
_SWEEP_SECONDS_PER_CALL = 5e-5


class OpenCall(Protocol):
    route: Route
    started: float

    def check(self) -> bool:
        """Runs the steps that are due, and warns or fails in time. Returns whether it is over.

        It never waits for a lock, since a signal's handler that needs the loop may be holding that.
        """

    def receivers(self) -> set[int]:
        """The ranks that have yet to take what it sends, if it has a handle."""


class OpenCalls:
    """The calls that have a handle or are awaited. The loop sweeps them while there are any."""

    def __init__(self, routes: Routes, timeout: float, stall_warning: float) -> None:
        self.routes, self.timeout, self.stall_warning = routes, timeout, stall_warning
        self.loop, self.loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self.all: dict[OpenCall, None] = {}
        self.lock = threading.RLock()  # for calls that are too small to have their own
        self.must_yield = yield_counter()
        self.is_closed = False
        # These get an error that the script has seen, and one with a handle that it may never see.
        self.on_raised: Callable[[Exception], None] = lambda error: None
        self.on_failure: Callable[[BaseException, float], None] = lambda error, started: None
        # Returns whether it has more to do at the next sweep.
        self.on_sweep: Callable[[], bool] = lambda: False
        # The ranks that died or failed, and those that left in good order.
        self.lost: set[int] = set()
        self.left: set[int] = set()
        # When each rank closed the group but kept its router, which therefore knows nothing.
        self.leavers: dict[int, float] = {}
        self._warned_at: dict[tuple[int | None, str], float] = {}
        self._is_sweeping = self._was_needed = False
        self._timer: asyncio.TimerHandle | None = None

    def keep_sweeping(self) -> None:
        """For any thread."""
        self._was_needed = True
        if not self._is_sweeping:
            self._is_sweeping = True
            self.call_on_loop(self._sweep)

    def call_on_loop(self, function: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop has closed, and the group with it.
            self.loop.call_soon_threadsafe(function)

    def close(self) -> None:
        self.is_closed = self.routes.is_closed = True
        self.routes.clear()
        self.routes.members.close()
        if self._timer is not None:
            self._timer.cancel()
        # Newest first, since an older one that fails could pass its message to a later one.
        for call in reversed(tuple(self.all)):
            call.check()

    def fault_of(self, transfer: Transfer, route: Route) -> Exception:
        """The error of a transfer that ended for a reason outside its message."""
        peer = None if route.rank is None else self.routes.members.get(route.rank)
        error = error_for(transfer.state, peer)
        if not isinstance(error, PeerGoneError) or route.rank is None:
            return error
        lost = PeerLostError(f"lost rank {route.rank}: {error}", [route.rank])
        lost.__cause__ = error
        return lost

    def is_due(self, timeout: float | None, started: float) -> bool:
        """Whether a call that still waits may have to warn or fail."""
        limit = min(self.timeout if timeout is None else timeout, self.stall_warning or math.inf)
        return bool(self.is_closed or self.lost or self.left or monotonic() - started >= limit)

    def departure(self, ranks: set[int] | None, started: float) -> PeerLostError | None:
        """The error of a call that needs `ranks`, or any rank, if it can no longer succeed."""
        if not (self.lost or self.left):
            return None
        long_ago = monotonic() - _LEAVER_SECONDS
        leavers = self.leavers.copy() if started < long_ago else {}
        gone = {rank for rank, since in leavers.items() if since < long_ago}
        if ranks is not None:
            gone &= ranks
            return PeerLostError(f"{name_ranks(gone)} left the group", gone) if gone else None
        routes, lost = self.routes, self.lost.copy()
        gone |= {r for r in lost | self.left if routes.members.get(r).is_gone}
        if lost := lost & gone:
            return PeerLostError(f"lost {name_ranks(lost)}", lost)
        is_alone = gone and len(gone | {routes.rank}) == routes.size
        return PeerLostError("every other rank has left", gone) if is_alone else None

    def warn(self, call: OpenCall, seconds: float) -> None:
        """Warns of a stalled call, unless a warning has covered it since it began."""
        route = call.route
        if call.started > self._warned_at.get(cause := (route.rank, route.hint), -math.inf):
            self._warned_at[cause] = monotonic()
            others = [each.route for each in tuple(self.all) if each is not call]
            count = sum((other.rank, other.hint) == cause for other in others)
            also = f", and {count} more like it are waiting" if count else ""
            logger.warning("%s has waited %g s%s. %s", route.label, seconds, also, route.hint)

    def _sweep(self, unchecked: list[OpenCall] | None = None) -> None:
        if self.is_closed or self.routes.peers.resources.abandoned:
            return
        unchecked = list(self.all) if unchecked is None else unchecked
        for _ in range(min(len(unchecked), _CHECKS_PER_TURN)):
            unchecked.pop().check()
        if unchecked:
            self.loop.call_soon(self._sweep, unchecked)
            return
        # Cleared before looking, so that a call which another thread adds meanwhile is not missed.
        was_needed, self._was_needed, self._is_sweeping = self._was_needed, False, False
        if self.on_sweep() or self.all or was_needed:
            self._is_sweeping = True
            seconds = max(_SWEEP_SECONDS, _SWEEP_SECONDS_PER_CALL * len(self.all))
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self.loop.call_later(seconds, self._sweep)
