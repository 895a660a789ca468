"""The session of one version of an elastic job."""

import dataclasses
from collections.abc import Iterable

from kungfu._core._current import own_arena
from kungfu._core._group import Group
from kungfu._core._session import Session
from kungfu.cluster.environment import Job, Settings
from kungfu.cluster.membership import JobRecord, MemberClient, WorkerStatus
from kungfu.cluster.rendezvous import Rendezvous
from kungfu.cluster.stores import RECONNECT_SECONDS

# Once all have given their addresses, only a dead network or a frozen rank makes connecting slow.
_LEAST_CONNECT_SECONDS = 5.0


class _RecordRendezvous(Rendezvous):
    """Swaps the members' addresses through the store that holds the record."""

    def __init__(
        self, member: MemberClient, record: JobRecord, attempt: int, timeout: float
    ) -> None:
        self._member, self._record, self._attempt, self._timeout = member, record, attempt, timeout
        self.lost: list[int] = []

    def exchange(self, address: str) -> list[str]:
        return self._member.exchange(self._record, self._attempt, address, self._timeout)

    def report_lost(self, ranks: Iterable[int]) -> None:
        self.lost = list(ranks)

    def close(self) -> None:
        """Does nothing, since the connection to the store outlives each version."""

    def abandon_after_fork(self) -> None:
        """Does nothing, since the connection to the store outlives each version."""


class VersionSession(Session):
    """The session among the members of one version. `attempt` counts reconnections.

    Each has a new thread and loop. Keeping them would save little, and let an old group's timers
    and tasks run on.
    """

    def __init__(
        self, job: Job, settings: Settings, member: MemberClient, record: JobRecord, attempt: int
    ) -> None:
        self.number, self.members = record.version, record.members
        rank, size = self.members.index(member.id), len(self.members)
        job = dataclasses.replace(job, rank=rank, size=size, version=self.number)
        # A survivor learns of a change only at its next call, so wait as long as a call would.
        is_start = record.phase == 0 and not record.is_stateless
        timeout = settings.join_timeout if is_start else settings.timeout
        self._by_record = _RecordRendezvous(member, record, attempt, timeout)
        connect = max(settings.link_timeout + RECONNECT_SECONDS, _LEAST_CONNECT_SECONDS)
        settings = dataclasses.replace(settings, join_timeout=connect)
        super().__init__(0, job, settings, self._by_record)

    def follow(self, record: JobRecord) -> None:
        """Ends every call if the record says that none can complete. Any thread may call it."""
        dropped = [
            rank
            for rank, member in enumerate(self.members)
            if member not in record.workers
            or record.workers[member].status is WorkerStatus.DISMISSED
        ]
        if record.last_failed_version >= self.number or self.job.rank in dropped:
            self.interrupt(dropped, f"version {self.number} of the job has ended")

    def has_failed(self) -> bool:
        return self.is_interrupted or bool(self.core.timed_out_addresses())

    def suspects(self) -> list[int]:
        """The ranks to blame for failed calls: those that were lost, or else those timed out on."""
        late = self.core.timed_out_addresses() if self.has_joined else set()
        return self._by_record.lost or [
            rank for rank, address in enumerate(self.addresses) if address in late
        ]


def rehearse_session(job: Job, settings: Settings) -> None:
    """Uses a group of one, so that a joiner pays for first uses before the members wait for it."""
    alone = dataclasses.replace(job, rank=0, size=1, port=0, rendezvous=None)
    session = Session(0, alone, settings)
    session.join(own_arena(), is_whole_job=False)
    try:
        Group(session, session.core).all_gather_object(None)
    finally:
        session.leave(abort=True)
