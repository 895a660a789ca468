"""Everything that can happen to a job. Any event may be sent again if its fate is unknown."""

import signal
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from kungfu.cluster.membership import _changes as changes
from kungfu.cluster.membership._exits import describe_status, shell_status
from kungfu.cluster.membership._record import (
    CheckpointEntry,
    ErrorReport,
    HostEntry,
    HostOffer,
    JobRecord,
    Outcome,
    WorkerStatus,
)
from kungfu.native import KungFuError
from kungfu.native.formatting import count_text

# The statuses of a process that a fault of its own has ended, as opposed to a kill from outside.
_CRASHES = {
    128 + number: number.name
    for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)
}


class RefusedError(KungFuError, ValueError):
    """The request cannot be met, and has changed nothing."""


class Event(Protocol):
    """A report or a request, as a change to the record."""

    def apply(self, record: JobRecord, now: float) -> None:
        """Changes a draft of the record."""


class Resize(NamedTuple):
    """Asks for a size. With `fit`, one that is out of reach becomes the nearest that is not."""

    size: int
    fit: bool = False

    def apply(self, record: JobRecord, now: float) -> None:
        size, policy = self.size, record.policy
        if self.fit:
            size = max(min(size, policy.max_size, record.slots), policy.min_size)
        else:
            _check_size(record, size)
            if size > record.slots:
                raise RefusedError(
                    f"Cannot have {count_text(size)}: the job's hosts have "
                    f"{count_text(record.slots, 'slot')}. Add a host first."
                )
        record.full_size = size
        if size != record.size:
            _request_size(record, size, None)


class Assign(NamedTuple):
    """Asks for exactly these (host, port). Those on hosts that nobody offers yet start later."""

    endpoints: Sequence[tuple[str, int]]

    def apply(self, record: JobRecord, now: float) -> None:
        endpoints = [(host, port) for host, port in self.endpoints]
        _check_size(record, len(endpoints))
        if len(set(endpoints)) < len(endpoints):
            raise RefusedError("The list of workers names one host and port twice.")
        for name in dict.fromkeys(host.name for host in record.hosts):
            slots = sum(host.slots for host in record.hosts if host.name == name)
            if (asked := sum(host == name for host, _ in endpoints)) > slots:
                room = count_text(slots, "slot")
                raise RefusedError(f"Cannot have {count_text(asked)} on {name}, which has {room}.")
        if endpoints != record.endpoints:
            _request_size(record, len(endpoints), endpoints)


class Stop(NamedTuple):
    """Every member leaves at its next commit, and the job ends well."""

    def apply(self, record: JobRecord, now: float) -> None:
        if not record.was_stopped:
            _request_size(record, 0, [])


class Offer(NamedTuple):
    """All of a launcher's hosts. Members on any that it no longer lists leave at their next commit.

    With `grow`, it also asks for a worker in each new slot, as far as the job may grow.
    """

    launcher: str
    hosts: Sequence[HostOffer]
    grow: bool = False

    def apply(self, record: JobRecord, now: float) -> None:
        offered, before = {offer.name: offer for offer in self.hosts}, record.slots
        for index, host in enumerate(record.hosts):
            if host.launcher != self.launcher:
                if record.policy.is_fixed and host.name in offered:
                    raise RefusedError(f"another launcher already runs {host.name}'s part.")
            elif offer := offered.pop(host.name, None):
                record.hosts[index] = HostEntry(**vars(offer), launcher=self.launcher)
            else:
                _drain(record, host)
        record.hosts += [HostEntry(**vars(new), launcher=self.launcher) for new in offered.values()]
        if self.grow and record.members and not record.was_stopped and record.slots > before:
            size = min(min(record.size, before) + record.slots - before, record.policy.max_size)
            if size > record.size:
                _request_size(record, size, None)


class Drain(NamedTuple):
    """The members on a launcher's hosts leave at their next commit."""

    launcher: str

    def apply(self, record: JobRecord, now: float) -> None:
        for host in record.hosts:
            if host.launcher == self.launcher:
                _drain(record, host)


class Withdraw(NamedTuple):
    """A launcher's hosts, or one of them, are gone, with any workers that they still had."""

    launcher: str
    host: str | None = None
    reason: str = "its launcher left"

    def apply(self, record: JobRecord, now: float) -> None:
        for host in list(record.hosts):
            if host.launcher != self.launcher or self.host not in (None, host.name):
                continue
            if record.policy.is_fixed and record.has_begun:
                Finish(1, f"lost the launcher on {host.name}: {self.reason}").apply(record, now)
            for worker in list(record.workers.values()):
                if record.host_of(worker) is host:
                    if worker.should_run and record.outcome is None:
                        changes.remove_lost(record, worker, f"was lost: {self.reason}", now)
                    record.workers.pop(worker.id, None)
            record.hosts.remove(host)


class Exited(NamedTuple):
    """A worker's process has ended, or will never start. A negative status is a signal."""

    worker: int
    status: int
    # What to say in place of the status, as in "was lost with its actor".
    how: str = ""

    def apply(self, record: JobRecord, now: float) -> None:
        if record.policy.is_fixed and record.is_running:
            record.exits[self.worker] = self.status
            if self.status and record.first_failed is None:
                record.first_failed = self.worker
        if (worker := record.workers.get(self.worker)) is None:
            return
        status, how = shell_status(self.status), self.how or describe_status(self.status)
        # Even if a peer has already reported it lost.
        if status in _CRASHES and worker.holds_state and not worker.error:
            error, failure = ErrorReport(_CRASHES[status], how), Outcome(status, f"{worker} {how}")
            if worker.status is not WorkerStatus.DETACHED and record.members:
                changes.count_error(record, worker.host, error, failure)
        if worker.status is WorkerStatus.MEMBER and status == 0:
            if record.phase % 2:
                changes.shrink_for(record, worker)
            else:
                record.is_closing = True
        elif worker.should_run and record.outcome is None:
            changes.remove_lost(record, worker, how, now, status)
        del record.workers[worker.id]


class Raised(NamedTuple):
    """A member has raised `error`, which counts if it is then lost. None: the script caught it."""

    worker: int
    error: ErrorReport | None

    def apply(self, record: JobRecord, now: float) -> None:
        if (worker := record.workers.get(self.worker)) and worker.status is WorkerStatus.MEMBER:
            worker.error = self.error


class Checkpointed(NamedTuple):
    """A member has found or written a State's checkpoint. None: that State has finished training.

    An older one takes the place of a newer only with `is_fallback`.
    """

    key: str
    checkpoint: CheckpointEntry | None
    is_fallback: bool = False

    def apply(self, record: JobRecord, now: float) -> None:
        known = record.checkpoints.get(self.key)
        if self.checkpoint is None:
            record.checkpoints.pop(self.key, None)
        elif known is None or known.number < self.checkpoint.number or self.is_fallback:
            record.checkpoints[self.key] = self.checkpoint


class Saved(NamedTuple):
    """One of `JobRecord.savers` has written the last checkpoint."""

    def apply(self, record: JobRecord, now: float) -> None:
        record.savers = []


class Finish(NamedTuple):
    """Ends the job now. The first outcome stands."""

    status: int
    reason: str

    def apply(self, record: JobRecord, now: float) -> None:
        if record.outcome is None:
            changes.end(record, Outcome(self.status, self.reason))


class Restart(NamedTuple):
    """A fixed job that failed in `version` starts again, once its hosts are offered anew."""

    version: int
    reason: str
    progress: int

    def apply(self, record: JobRecord, now: float) -> None:
        if self.version == record.version and record.is_running:
            record.restarts, record.progress = record.restarts + 1, self.progress
            record.exits, record.first_failed = {}, None
            record.warn(self.reason)


class Ready(NamedTuple):
    """A joiner has started, and waits to be let in."""

    worker: int
    phase: int = 0

    def apply(self, record: JobRecord, now: float) -> None:
        worker = record.workers.get(self.worker)
        if worker and worker.status in (WorkerStatus.STARTING, WorkerStatus.READY):
            worker.status, worker.phase = WorkerStatus.READY, self.phase


class Synced(NamedTuple):
    """A member has the job's state, so `version` has got over whatever failed before it."""

    worker: int
    version: int | None = None

    def apply(self, record: JobRecord, now: float) -> None:
        if (worker := record.workers.get(self.worker)) and worker.status is WorkerStatus.MEMBER:
            worker.holds_state = True
            if self.version == record.version:
                record.last_failure = None


class PhaseChanged(NamedTuple):
    """The members of `version` enter or leave `kf.elastic.run`, or say what state they have."""

    version: int
    phase: int = 0
    is_stateless: bool = False
    is_sharded: bool = False

    def apply(self, record: JobRecord, now: float) -> None:
        record.is_stateless |= self.is_stateless
        record.is_sharded |= self.is_sharded
        if self.version == record.version and self.phase > record.phase:
            # The job has got over whatever failed before.
            record.phase, record.last_failure = self.phase, None


class Committed(NamedTuple):
    """The members of `version` have agreed to stop here for the planned change."""

    version: int
    progress: int = 0
    may_leave: Sequence[int] | None = None  # with sharded state, those who have handed it on

    def apply(self, record: JobRecord, now: float) -> None:
        if self.version != record.version or record.outcome:
            return
        # Even if the plan was called off, since the members may disagree about that.
        record.progress, record.last_failure = self.progress, None
        changes.next_version(record, self.may_leave)


class VersionFailed(NamedTuple):
    """A member cannot go on in `version`, because of `suspects`."""

    version: int
    suspects: Sequence[int] = ()
    what_happened: str = "was lost"

    def apply(self, record: JobRecord, now: float) -> None:
        if self.version != record.version or record.outcome:
            return
        record.last_failed_version = record.version
        for worker in record.live_members:
            if worker.id in self.suspects:
                changes.remove_lost(record, worker, self.what_happened, now)


def _check_size(record: JobRecord, size: int) -> None:
    policy = record.policy
    if not policy.min_size <= size <= policy.max_size:
        raise RefusedError(
            f"Cannot have {count_text(size)}: the job was started for {policy.min_size} to "
            f"{policy.max_size} (-min-np and -max-np)."
        )
    if record.outcome or record.is_closing:
        raise RefusedError(f"Cannot have {count_text(size)}: the job is ending.")


def _request_size(record: JobRecord, size: int, endpoints: list[tuple[str, int]] | None) -> None:
    record.size, record.full_size, record.endpoints = size, size, endpoints
    record.request += 1
    record.note(f"asked for {count_text(size)}")


def _drain(record: JobRecord, host: HostEntry) -> None:
    if not host.is_draining:
        host.is_draining = True
        record.warn(f"{host.name} is leaving")
        for worker in (*record.live_members, *record.joiners):
            if record.host_of(worker) is host:
                changes.shrink_for(record, worker)
