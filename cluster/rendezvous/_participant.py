"""What rank 0 and the other ranks have in common while they meet. See _records.py."""

import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection

from kungfu.cluster._errors import RendezvousError
from kungfu.cluster.environment._job import Job
from kungfu.cluster.hosts._process import is_running, this_process
from kungfu.cluster.rendezvous._records import PING, PONG, RankClaim, RankPresence, RendezvousRound
from kungfu.cluster.rendezvous._reports import EXITS, exited_ranks, loss_key
from kungfu.cluster.stores._refusals import fingerprint
from kungfu.cluster.stores._store import Store
from kungfu.native.formatting import name_ranks
from kungfu.transport.timers import StallTimer

logger = logging.getLogger("kungfu")

# How often a waiting rank stops waiting on the store, to check the clock and other processes.
POLL_INTERVAL = 0.5
# A rank 0 on another machine gets this long to answer a ping before it counts as dead.
_PING_TIMEOUT = 3.0
_ADVICE = "Check that every rank was started, uses KungFu, and has the same store and job id."


class JoinTimer(StallTimer):
    """Warns once about a rendezvous that takes long, then times it out."""

    warn_after = 10.0

    def __init__(self, job: Job, timeout: float) -> None:
        super().__init__(timeout, self.warn_after)
        self._job = job

    def check(self, find_missing: Callable[[], Collection[int]], detail: str = "") -> None:
        expired = not self.time_left
        if not (expired or self.take_warning()):
            return
        rank, missing, advice = self._job.rank, find_missing(), detail or _ADVICE
        awaited = f"for {name_ranks(missing) or 'the store'} to join job {self._job.job_id!r}"
        if expired:
            raise RendezvousError(
                f"rank {rank} gave up after waiting {self.timeout:g} s {awaited}. "
                f"{advice} KUNGFU_JOIN_TIMEOUT sets how long to wait.",
                missing,
            )
        logger.warning("rank %d has waited %.0f s %s. %s", rank, self.waited, awaited, advice)


class Participant(ABC):
    """One rank's attempt to meet the others, over one connection to the store."""

    # A job that has just crashed gets this long to finish dying before it counts as live.
    crash_grace = 2.0

    def __init__(self, store: Store, job: Job, generation: int, timer: JoinTimer) -> None:
        self.store = store
        self.job = job
        self.generation = generation
        self.timer = timer
        self.process = this_process()
        self.presence_key = RankPresence.key(job.rank)
        self.token = os.urandom(8).hex()
        # Whether others may be counting on us, so that starting over is no longer harmless.
        self.committed = False
        self._arrived_at = time.time()
        self._old_exits: bytes | None = None
        self._succeeded = False
        self._probe: tuple[str, float, bytes | None] | None = None

    def run(self, address: str) -> list[str]:
        if self.store.persistent:
            self._old_exits = self.store.get(EXITS)
            self.store.delete(loss_key(self.job.rank))
        self.store.set(self.presence_key, RankPresence(self.process).encode())
        addresses = self.exchange(address)
        self._succeeded = True
        return addresses

    def leave(self) -> None:
        """Removes our keys, so that the rank is free to be claimed again."""
        if not self._succeeded:
            presence = RankPresence(self.process, gave_up_at=time.time())
            self.store.set(self.presence_key, presence.encode())
        self.withdraw()

    @abstractmethod
    def exchange(self, address: str) -> list[str]:
        """Publishes `address`, and returns every rank's."""

    @abstractmethod
    def withdraw(self) -> None:
        """Deletes the keys that this rank holds."""

    def fingerprint(self, round_token: str) -> str:
        return f"{fingerprint(self.job.secret, round_token)} {self.job.launch}"

    def has_left(self, record: RendezvousRound | RankClaim) -> bool:
        """Whether the writer of `record` is known to be gone."""
        if record.process == self.process:
            return record.generation < self.generation
        return is_running(record.process, self.process) is False

    def is_live(self, other: RendezvousRound) -> bool | None:
        """Whether the rank 0 of a round in our way still runs. None: ask again soon.

        On its own machine the kernel tells, and from another it is pinged through the store. One
        that is frozen meanwhile is taken for dead, which does not disturb a job that has formed.
        """
        if self.has_left(other) or other.failure:
            return False
        visible = is_running(other.process, self.process)
        if self._probe is None or self._probe[0] != other.token:
            self._probe = (other.token, time.monotonic(), self.store.get(PONG))
            if not visible:
                self.store.set(PING, os.urandom(8).hex().encode())
        _, since, old_pong = self._probe
        waited = time.monotonic() - since
        if waited < self.crash_grace and self.timer.time_left:
            return None
        answer = self.store.get(PONG) or b""
        if visible or (answer != old_pong and answer.startswith(other.token.encode())):
            return True
        return None if waited < _PING_TIMEOUT else False

    def claimed_twice(self, holder: RendezvousRound | RankClaim) -> RendezvousError:
        rank = self.job.rank
        return RendezvousError(
            f"rank {rank} of job {self.job.job_id!r} is claimed twice: {holder.process} already "
            "holds it. Either a second live job has the same id (give each its own "
            "KUNGFU_JOB_ID), or two processes have the same rank (a rank's subprocess inherits "
            "its variables, and must not join).",
            [rank],
        )

    def exited(self, marks: bytes | None) -> set[int]:
        ranks = exited_ranks(marks, self._old_exits, self.process)
        return {rank for rank in ranks if rank < self.job.size and rank != self.job.rank}

    def ended_early(self, ranks: Collection[int]) -> RendezvousError:
        return RendezvousError(
            f"{name_ranks(ranks)} exited without joining job {self.job.job_id!r}. "
            "Every rank must start KungFu, or none.",
            ranks,
            lost=True,
        )

    def not_arrived(self) -> list[int]:
        def is_here(presence: RankPresence | None) -> bool:
            if presence is None:
                return False
            if presence.gave_up_at is not None:
                return presence.gave_up_at > self._arrived_at
            return is_running(presence.process, self.process) is not False

        raw = self.store.get_many([RankPresence.key(rank) for rank in range(self.job.size)])
        return [rank for rank, each in enumerate(raw) if not is_here(RankPresence.decode(each))]
