"""This launcher's workers: it runs exactly those that the record gives it."""

import asyncio
import time
from dataclasses import dataclass

from kungfu.cli.hosts import _host_agent as _machine
from kungfu.cli.hosts._supervisor import Supervisor
from kungfu.cli.job._blame import describe_status, shell_status
from kungfu.cli.job._environment import chosen_by_user, describe_members, describe_worker
from kungfu.cli.job._host_set import Berth, Fleet
from kungfu.cli.job._record_client import Link
from kungfu.cli.job._resources import cpus_for
from kungfu.cli.job._spec import Plan
from kungfu.cluster.environment import Job
from kungfu.cluster.membership import Exited, JobRecord, RecordStore, WorkerEntry, WorkerStatus
from kungfu.cluster.rendezvous import MONITOR_VARIABLE
from kungfu.transport import join_address

# Peers often notice a failure before the worker has printed its traceback.
_LAST_WORDS = 2.0
# A process stuck in a driver can outlast SIGKILL for ever.
_STOP_TIMEOUT = 10.0


@dataclass
class _Process:
    berth: Berth
    number: int
    was_member: bool = False
    stop: asyncio.TimerHandle | None = None
    abandon_at: float | None = None
    """Set once it has been told to stop."""


class Crew:
    def __init__(
        self, plan: Plan, supervisor: Supervisor, fleet: Fleet, link: Link, port: int
    ) -> None:
        self.running: dict[int, _Process] = {}
        self.last_status: int | None = None
        """That of the last worker to end."""
        self._plan = plan
        self._supervisor = supervisor
        self._options = supervisor.options
        self._fleet = fleet
        self._link = link
        self._port = port
        self._seen: set[int] = set()
        supervisor.on_end = self._on_end

    def follow(self, record: JobRecord) -> None:
        self._seen &= record.workers.keys()
        for worker in record.workers.values():
            if worker.agent != self._link.agent or worker.id in self._seen:
                continue
            if worker.should_run and (berth := self._fleet.ready.get(worker.host)):
                self._seen.add(worker.id)
                self._start(record, worker, berth)
            elif worker.status in (WorkerStatus.DETACHED, WorkerStatus.DISMISSED):
                self._seen.add(worker.id)
                self._link.send(Exited(worker.id, 0))
        for worker_id, process in list(self.running.items()):
            if process.berth.failure:
                del self.running[worker_id]
            elif process.abandon_at is not None and time.monotonic() > process.abandon_at:
                del self.running[worker_id]
                self._supervisor.console.warn(f"worker {worker_id} did not end after SIGKILL")
                self._link.send(Exited(worker_id, 1))
            else:
                self._mind(process, record.workers.get(worker_id), record)

    def _mind(self, process: _Process, worker: WorkerEntry | None, record: JobRecord) -> None:
        if worker is not None and worker.should_run:
            process.was_member |= worker.status is WorkerStatus.MEMBER
            return
        loop = asyncio.get_running_loop()
        is_detached = worker is not None and worker.status is WorkerStatus.DETACHED
        if is_detached and not (record.outcome and record.outcome.status):
            delay = min(record.policy.join_timeout, 1e9)
        else:
            delay = _LAST_WORDS * process.was_member
        if process.stop is None or process.stop.when() > loop.time() + delay:
            if process.stop is not None:
                process.stop.cancel()
            process.stop = loop.call_later(delay, self._stop, process, str(worker or "a worker"))

    def _stop(self, process: _Process, name: str) -> None:
        if process.was_member:
            self._supervisor.console.warn(f"stopping {name}, which has left the job")
        process.berth.send("stop_worker", worker=process.number)
        process.abandon_at = time.monotonic() + _STOP_TIMEOUT

    def _on_end(self, ended: _machine.Worker) -> None:
        self._supervisor.ended.clear()
        ended.environment.clear()
        if (process := self.running.pop(ended.rank, None)) is None:
            return
        assert ended.status is not None
        self.last_status, how = ended.status, describe_status(ended.status)
        if process.stop is not None:
            process.stop.cancel()
            if ended.status and process.abandon_at is None:  # The record no longer cares.
                name = process.berth.host.name
                self._supervisor.console.warn(f"worker {ended.rank} on {name} {how}")
        process.berth.send("stop_worker", worker=process.number)  # For what it left behind.
        self._link.send(Exited(ended.rank, shell_status(ended.status), how))

    def _start(self, record: JobRecord, worker: WorkerEntry, berth: Berth) -> None:
        options, plan, url = self._options, self._plan, self._plan.url
        if berth.ready["relay_port"]:
            url = f"tcp://{join_address(plan.loopback, berth.ready['relay_port'])}"
        peers = record.ranked
        if worker.is_joiner:
            peers = [peer for peer in (*peers, *record.joiners) if not peer.is_leaving]
        on_host = [peer.id for peer in peers if peer.host == worker.host]
        rank, size = record.expected_place(worker)
        job = Job(
            rank=rank,
            size=size,
            host=berth.ready["address"],
            port=worker.port if plan.ports else 0,
            job_id=plan.job_id,
            secret=plan.secret,
            rendezvous=url,
            local_rank=on_host.index(worker.id),
            local_size=len(on_host),
        )
        # Pretend hosts share this machine's CPUs.
        ready = self._fleet.ready
        sharing = [worker.host] if berth.remote else [n for n in ready if not ready[n].remote]
        facts = {**berth.facts, "neighbours": sum(peer.host in sharing for peer in peers)}
        chosen = chosen_by_user(options, berth.facts, berth.remote)
        environment = (
            chosen
            | describe_members(
                options,
                [join_address(peer.host, peer.port if plan.ports else 0) for peer in peers],
                [join_address(n, self._port) for n in dict.fromkeys(s.name for s in record.sites)],
            )
            | describe_worker(options, job, worker.slot, facts, chosen, self._port)
            | RecordStore.worker_environ(record, worker)
            | {MONITOR_VARIABLE: "", "KUNGFU_ELASTIC_MODE": "reload" * record.policy.reload}
        )
        label = f"{worker.host}.{job.port or worker.id}"
        process = _machine.Worker(worker.id, label, options.arguments, environment)
        if job.port:  # Another worker may have this port later.
            process.log_name = f"{label}@{environment['KUNGFU_INIT_CLUSTER_VERSION']}"
        if options.affinity:
            seats = [
                (site.name, slot)
                for site in record.sites
                if site.agent == worker.agent and site.name in sharing
                for slot in range(max(min(site.slots, record.policy.max_size), worker.slot + 1))
            ]
            seat = seats.index((worker.host, worker.slot))
            process.cpus = cpus_for(seat, len(seats), facts["cpus"])
        self.running[worker.id] = _Process(berth, self._supervisor.start(berth, process))
