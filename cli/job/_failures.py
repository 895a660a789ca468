"""What the first launcher of a fixed job makes of a failure: whom it blames, and what follows."""

from kungfu.cli.hosts import Supervisor
from kungfu.cli.job._auto_recover import ProgressMonitor
from kungfu.cli.job._record_client import RecordClient
from kungfu.cli.job._worker_set import WorkerSet
from kungfu.cluster.membership import Finish, Outcome, blame
from kungfu.cluster.rendezvous import lost_reports

# After a rank fails, the others have this long to notice and to say what they saw.
_REPORT_GRACE = 2.0
# Each launcher then has to get their exits into the record.
_GRACE_PER_LAUNCHER = 0.01


async def handle_failures(
    supervisor: Supervisor, records: RecordClient, workers: WorkerSet
) -> None:
    """Ends the job at its first failure, or with -auto-recover restarts it."""
    options = supervisor.options
    monitor = ProgressMonitor(supervisor, records) if options.auto_recover else None
    while True:
        await supervisor.wait(lambda: records.record.is_running)
        hosts = [host.name for host in records.record.hosts for _ in range(host.slots)]
        stuck = await monitor.find_stuck_batch() if monitor else None
        failure = stuck or await _find_culprit(supervisor, records, workers, hosts)
        records.send(await monitor.restart_or_finish(failure) if monitor else Finish(*failure))
        await supervisor.wait(lambda: not records.record.is_running)


async def _find_culprit(
    supervisor: Supervisor, records: RecordClient, workers: WorkerSet, hosts: list[str]
) -> Outcome:
    """Waits for a rank to fail, and for the others' reports. `hosts` has each rank's."""
    await supervisor.wait(lambda: records.record.first_failed is not None)
    grace = _REPORT_GRACE + _GRACE_PER_LAUNCHER * len(records.other_launchers)
    await supervisor.wait(lambda: len(records.record.exits) == len(hosts), grace)
    # A rank reports whom it lost before it exits, so the exits are read first.
    record = records.record
    # Writes race each other, so the record's order counts only where we know no better.
    first = workers.first_failed if workers.first_failed in record.exits else record.first_failed
    assert first is not None
    lost = await records.store.attempt(lost_reports, 1.0)
    return blame(first, record.exits, lost or {}, hosts)
