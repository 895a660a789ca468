"""The steps that events and the decision share. Each changes a draft of the record in place."""

from collections.abc import Sequence

from kungfu.cluster.membership._record import (
    ErrorReport,
    HostHealth,
    JobRecord,
    Outcome,
    WorkerEntry,
    WorkerStatus,
)
from kungfu.native.formatting import count_text

# Workers that die together are one failure of their host.
_SAME_FAILURE_SECONDS = 0.2
_FORGIVEN_AFTER_SECONDS = 600.0
_ERRORS_KEPT = 32


def dismiss(record: JobRecord, worker: WorkerEntry) -> None:
    """Has its launcher end the worker. Unless it never started, it keeps its slot until then."""
    if worker.status is WorkerStatus.QUEUED:
        del record.workers[worker.id]
    worker.status, worker.is_leaving = WorkerStatus.DISMISSED, False


def shrink_for(record: JobRecord, worker: WorkerEntry) -> None:
    """Lowers the job's size by a worker that goes, so that no other starts in its stead unasked."""
    if record.policy.replace:
        return
    others = [
        other
        for other in (*record.live_members, *record.joiners)
        if other is not worker and (host := record.host_of(other)) and not host.is_draining
    ]
    if record.endpoints is None:
        # A member that was about to leave fills the gap, if there is one.
        if len(others) < record.size:
            record.size -= 1
    elif (worker.host, worker.port) in record.endpoints:
        record.endpoints.remove((worker.host, worker.port))
        # One that the list omits stays only if the job could not go on without it.
        spare = [(o.host, o.port) for o in others if (o.host, o.port) not in record.endpoints]
        record.endpoints += spare[: max(record.policy.min_size - len(record.endpoints), 0)]
        record.size = len(record.endpoints)


def remove_lost(
    record: JobRecord, worker: WorkerEntry, what_happened: str, now: float, status: int = 1
) -> None:
    """Takes out a member or a joiner. `decide` then gives the survivors a new version."""
    if worker.error:
        what_happened = f"raised {worker.error.text}"
    reason = f"{worker} {what_happened}"
    if worker.id in record.members:
        reason = f"rank {record.members.index(worker.id)} ({worker}) {what_happened}"
    record.note(reason, is_warning=True, lost_worker=worker.id)
    if worker.status is WorkerStatus.MEMBER:
        record.last_failed_version = record.version
        record.last_failure = Outcome(status, reason)
        if worker.error:
            count_error(record, worker.host, worker.error, record.last_failure)
    if (host := record.host_of(worker)) and not host.is_draining:
        shrink_for(record, worker)
    dismiss(record, worker)
    _count_host_failure(record, worker.host, now)


def count_error(record: JobRecord, host: str, error: ErrorReport, failure: Outcome) -> None:
    """Fails the job at an error that would end each worker in turn, unless one host is at fault."""
    if error.is_fatal:
        record.fatal_failure = record.fatal_failure or failure
    elif error.origin not in record.errors:
        record.errors = dict([*record.errors.items(), (error.origin, host)][-_ERRORS_KEPT:])
    elif record.errors[error.origin] != host or _depends_on(record, host):
        reason = f"{failure.reason}. A second worker has now met {error.origin}"
        record.fatal_failure = record.fatal_failure or failure._replace(reason=reason)


def _depends_on(record: JobRecord, host: str) -> bool:
    """Whether the job needs the host's workers, or runs there what only rank 0 runs."""
    names = [worker.host for worker in record.live_members]
    return names[:1] == [host] or len(names) - names.count(host) < record.policy.min_size


def _count_host_failure(record: JobRecord, name: str, now: float) -> None:
    """Gives a host that keeps failing a pause."""
    health = record.health.setdefault(name, HostHealth())
    since = now - health.last_failure
    if health.failures and abs(since) < _SAME_FAILURE_SECONDS:
        return
    health.failures = 1 if since > _FORGIVEN_AFTER_SECONDS else health.failures + 1
    health.last_failure = now
    if pause := record.policy.pause_after(health.failures):
        health.cool_until = now + pause
        record.warn(f"{name} has failed {health.failures} times: no new workers for {pause:g} s")


def next_version(record: JobRecord, may_leave: Sequence[int] | None = None) -> None:
    """Lets the leavers go and the ready joiners in. With nobody left, the job reloads or ends."""
    is_reload = record.policy.reload and record.has_planned_change
    before, holders = len(record.members), [w.id for w in record.live_members if w.holds_state]
    for worker in record.live_members:
        if worker.is_leaving and (may_leave is None or worker.id in may_leave or is_reload):
            worker.status, worker.is_leaving = WorkerStatus.DETACHED, False
    members = [*record.live_members, *record.ready_joiners]
    # Scripts copy from rank 0. A loss can cut a hand-over short for one newcomer and not the next.
    if holder := next((worker for worker in members if worker.holds_state), None):
        members.sort(key=lambda worker: worker is not holder)
    for worker in members:
        worker.status = WorkerStatus.MEMBER
    record.members = [worker.id for worker in members]
    if not members and record.checkpoints and record.phase % 2:
        record.savers = holders
    record.version += 1
    record.note(f"version {record.version} has {count_text(len(members))}, after {before}")
    if is_reload and record.size:
        record.note(f"reloading with {count_text(record.size)} from progress {record.progress}")
        start_over(record)
    elif not members:
        end(record, Outcome(0, "every worker was asked to leave"))


def start_over(record: JobRecord) -> None:
    """Clears the way for new first workers, who start once the old ones have exited."""
    record.members, record.phase, record.last_failure = [], 0, None
    record.is_closing, record.short_since, record.fatal_failure = False, None, None


def end(record: JobRecord, outcome: Outcome) -> None:
    record.outcome = outcome
    for worker in list(record.workers.values()):
        if worker.is_joiner or (worker.status is WorkerStatus.MEMBER and outcome.status):
            dismiss(record, worker)
