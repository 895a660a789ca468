"""What a group waits for before it closes: calls whose failure nobody would hear of."""

import asyncio
import logging
import time
from typing import Any

from kungfu.collective._errors import CollectiveTimeoutError
from kungfu.collective.engine import Engine
from kungfu.collective.p2p import PeerCalls
from kungfu.native.formatting import name_ranks
from kungfu.transport.timers import StallTimer

logger = logging.getLogger("kungfu")

# Once the group is broken, what it still has to send is only the reason.
BROKEN_SECONDS = 0.5
# How long to wait for a daemon thread's call, or for one whose waiter will see it fail.
_ATTENDED_SECONDS = 5.0
# A rank that is itself leaving takes only what it has already asked for.
_LEAVER_SECONDS = 2.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.05


async def finish_calls(
    engine: Engine, peer_calls: PeerCalls, timeout: float | None, subgroups: asyncio.Future[Any]
) -> None:
    """Waits for collectives and for receivers, by default for up to the group's timeout."""
    timer = StallTimer(engine.timeout if timeout is None else timeout, engine.stall_warning)
    while True:
        waited, receivers = timer.waited, _receivers(engine, peer_calls)
        is_early = waited < _ATTENDED_SECONDS
        is_running = [
            not task.done() if task.must_finish else is_early and task.is_running()
            for task in tuple(engine.tasks.all)
        ]
        is_running.append(engine.nccl.may_yet_finish)
        if not (any(is_running) or receivers or not subgroups.done()):
            return
        if waited >= timer.timeout or (engine.is_broken and waited >= BROKEN_SECONDS):
            break
        if timeout is None and waited > _LONGEST_PAUSE:
            engine.membership.announce_leaving(engine.layout.rank, engine.calls_made())
        if receivers and (seconds := timer.take_warning()):
            text = "Rank %d has waited %g s to leave, for %s to receive what it sent."
            logger.warning(text, engine.layout.rank, seconds, name_ranks(receivers))
        pause = min(_SHORTEST_PAUSE + waited / 10, _LONGEST_PAUSE)
        if subgroups.done():
            await asyncio.sleep(pause)
        else:
            await asyncio.wait([subgroups], timeout=pause)
    if receivers:
        text = (
            f"{name_ranks(receivers)} had not received what rank {engine.layout.rank} sent, "
            f"{waited:.3g} s after that began to leave."
        )
        # Any error at all has told the script that its group is broken.
        since = 0 if engine.is_broken else timer.started
        engine.unreported.note_failure(CollectiveTimeoutError(text, receivers), since)


def _receivers(engine: Engine, peer_calls: PeerCalls) -> set[int]:
    """The ranks that may still receive what this one has sent them."""
    membership, long_ago = engine.membership, time.monotonic() - _LEAVER_SECONDS
    gone = {cause.rank for _, cause in membership.history if cause.kind in ("left", "lost")}
    leaving = {rank for rank, (heard, _) in membership.leaving.items() if heard < long_ago}
    return peer_calls.receivers() - gone - leaving
