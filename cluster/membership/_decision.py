"""What follows from events and the passing of time. Free of I/O."""

from collections.abc import Iterable

from kungfu.cluster.membership import _changes as changes
from kungfu.cluster.membership._events import Event
from kungfu.cluster.membership._placement import new_workers, wanted_workers
from kungfu.cluster.membership._record import JobRecord, Outcome, WorkerEntry, WorkerStatus
from kungfu.native.formatting import count_text


def decide(record: JobRecord, events: Iterable[Event], now: float) -> JobRecord:
    """The next record, or `record` itself if nothing changes. Raises `RefusedError`.

    `now` is a wall clock, of whichever host decides. Skew only stretches timeouts of minutes.
    """
    draft = JobRecord.decode(record.encode(compress=False))
    for event in events:
        event.apply(draft, now)
    if draft.policy.is_fixed:
        _advance_fixed(draft)
    else:
        _advance_elastic(draft, now)
    if draft == record:
        return record
    draft.serial += 1
    return draft


def _advance_fixed(record: JobRecord) -> None:
    """Starts the ranks once every host is ready, and ends the job once all have succeeded."""
    if record.is_running:
        if len(record.exits) == record.size and record.first_failed is None:
            changes.end(record, Outcome(0, "every worker has finished"))
    elif record.outcome is None and not record.missing_hosts:
        hosts = {host.name: host for host in record.hosts}
        record.hosts = [hosts[name] for name in record.policy.host_order]
        record.version = record.restarts


def _advance_elastic(record: JobRecord, now: float) -> None:
    if record.savers:
        _await_last_checkpoint(record)
    if record.members and record.outcome is None:
        _update_members(record, now)
    if not record.members and record.outcome is None:
        _start_first_workers(record, now)
    used = {(worker.launcher, worker.host) for worker in record.workers.values()}
    record.hosts = [h for h in record.hosts if not h.is_draining or (h.launcher, h.name) in used]


def _await_last_checkpoint(record: JobRecord) -> None:
    """A saver that ends leaves the write to the next. With none left, the job has failed."""
    record.savers = [saver for saver in record.savers if saver in record.workers]
    if not record.savers:
        changes.end(record, Outcome(1, "the last workers left, and none could write a checkpoint"))


def _start_first_workers(record: JobRecord, now: float) -> None:
    """Starts the first workers, all at once, when there is room and any earlier ones are gone."""
    if record.was_stopped:
        return changes.end(record, Outcome(0, "every worker was asked to leave"))
    if record.workers or not record.size:
        return
    first = list(new_workers(record, [], now))
    # A job that starts over makes do with the hosts that are left.
    is_shrunk = record.next_id > 0 and len(first) == record.slots >= record.policy.min_size
    if len(first) < record.size and not is_shrunk:
        return _wait_for_more(record, len(first), record.size, "slot", now)
    record.full_size = record.size
    if not record.policy.replace and record.endpoints is None:
        record.size = len(first)
    for worker in first:
        worker.status, worker.holds_state, worker.started = WorkerStatus.MEMBER, True, now
        _add(record, worker)
    record.members, record.short_since = [worker.id for worker in first], None
    record.version += 1
    record.note(f"version {record.version} starts with {count_text(len(first))}")


def _update_members(record: JobRecord, now: float) -> None:
    """Plans the next change, and makes it at once if this version cannot go on."""
    for joiner in record.joiners:
        limit = record.policy.join_timeout
        if joiner.status is WorkerStatus.STARTING and now - joiner.started > limit:
            what_happened = f"was not ready after {limit:g} s (KUNGFU_JOIN_TIMEOUT)"
            changes.remove_lost(record, joiner, what_happened, now)
    if record.fatal_failure or not any(worker.holds_state for worker in record.live_members):
        return _end_or_start_over(record)
    if record.is_closing:
        for joiner in record.joiners:
            changes.dismiss(record, joiner)
    else:
        _plan_change(record, now)
    # Members that wait for more workers reach no commit, and lose nothing by changing now.
    is_short = len(record.members) < record.policy.min_size and not record.is_sharded
    if record.last_failed_version == record.version or (is_short and record.has_planned_change):
        record.last_failed_version = record.version
        changes.next_version(record, [] if record.is_sharded else None)
        if not record.members:
            return
        if not record.is_closing:
            _plan_change(record, now)
    if len(record.members) < record.policy.min_size:
        _wait_for_more(record, len(record.members), record.policy.min_size, "worker", now)
    else:
        record.short_since = None


def _plan_change(record: JobRecord, now: float) -> None:
    """Starts the workers that are missing, and marks those that should leave."""
    kept = wanted_workers(record)
    added = list(new_workers(record, kept, now))
    if record.policy.reload:
        differs = bool(added) or len(kept) < len(record.live_members)
        for worker in record.live_members:
            worker.is_leaving = differs
        return
    kept_ids = {worker.id for worker in kept}
    for joiner in record.joiners:
        if joiner.id not in kept_ids:
            changes.dismiss(record, joiner)
    for worker in added:
        _add(record, worker)
    _start_queued(record, now)

    # A request that adds and removes makes one change, unless a slot must be freed first.
    statuses = {joiner.status for joiner in record.joiners}
    is_early = WorkerStatus.STARTING in statuses and WorkerStatus.QUEUED not in statuses
    for worker in record.live_members:
        host = record.host_of(worker)
        is_urgent = host is None or host.is_draining
        worker.is_leaving = worker.id not in kept_ids and (is_urgent or not is_early)
    has_successors = bool(kept or added or record.endpoints)
    if has_successors and not any(w.holds_state and not w.is_leaving for w in record.live_members):
        next(worker for worker in record.live_members if worker.holds_state).is_leaving = False


def _start_queued(record: JobRecord, now: float) -> None:
    def slot_of(worker: WorkerEntry) -> tuple[str, str, int]:
        return worker.launcher, worker.host, worker.slot

    running = [each for each in record.workers.values() if each.status is not WorkerStatus.QUEUED]
    slots = {slot_of(worker) for worker in running}
    ports = {(worker.host, worker.port) for worker in running}
    for joiner in record.joiners:
        is_free = slot_of(joiner) not in slots and (joiner.host, joiner.port) not in ports
        if joiner.status is WorkerStatus.QUEUED and is_free:
            joiner.status, joiner.started = WorkerStatus.STARTING, now
            record.note(f"starting {joiner}")


def _end_or_start_over(record: JobRecord) -> None:
    """For when no member that holds the state is left, or those that are must not go on."""
    failure = record.fatal_failure or record.last_failure
    if failure is None:
        return changes.end(record, Outcome(0, "every worker has finished"))
    if record.restarts < record.policy.restarts and not record.is_closing:
        record.restarts += 1
        record.last_failed_version = record.version
        for worker in (*record.live_members, *record.joiners):
            changes.dismiss(record, worker)
        if record.size < record.full_size:
            record.size, record.endpoints = record.full_size, None
        record.warn(f"starting over ({record.restarts} of {record.policy.restarts} times)")
        return changes.start_over(record)
    is_explained = record.is_closing or record.fatal_failure
    ending = "" if is_explained else ", and no worker that holds the state is left"
    changes.end(record, Outcome(failure.status, failure.reason + ending))


def _wait_for_more(record: JobRecord, have: int, need: int, noun: str, now: float) -> None:
    limit = record.policy.join_timeout
    if record.short_since is None:
        record.short_since = now
        if record.next_id:
            record.warn(
                f"waiting up to {limit:g} s for more workers: the job has {count_text(have, noun)} "
                f"and needs {need}. Add a host, or ask with kungfu-ctl resize"
            )
    elif now - record.short_since > limit and not record.joiners:
        reason = (
            f"the job has {count_text(have, noun)} and needs {need}, after waiting {limit:g} s "
            "(KUNGFU_JOIN_TIMEOUT)"
        )
        changes.end(record, Outcome(1, reason))


def _add(record: JobRecord, worker: WorkerEntry) -> None:
    record.workers[worker.id] = worker
    record.next_id = worker.id + 1
