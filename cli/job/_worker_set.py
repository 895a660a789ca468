"""This launcher's workers: it runs exactly those that the record gives it."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kungfu.cli._supervisor import Supervisor
from kungfu.cli.hosts import HostAgent, LauncherInput, WorkerProcess
from kungfu.cli.job._auto_recover import arguments_after
from kungfu.cli.job._environment import cpus_for, job_variables, worker_variables
from kungfu.cli.job._host_set import HostSet
from kungfu.cli.job._record_client import RecordClient
from kungfu.cli.job._spec import JobSpec
from kungfu.cluster.environment import Job
from kungfu.cluster.membership import (
    Exited,
    JobRecord,
    RecordStore,
    WorkerEntry,
    WorkerStatus,
    describe_status,
)
from kungfu.cluster.rendezvous import mark_exited
from kungfu.transport import join_address
from kungfu.transport.addresses import loopback

# Peers often notice a failure before the worker has printed its traceback.
_TRACEBACK_GRACE = 2.0
# A process stuck in a driver can outlast SIGKILL for ever.
_KILL_TIMEOUT = 7.0


@dataclass
class _RunningWorker:
    agent: HostAgent
    was_member: bool = False
    stop: asyncio.TimerHandle | None = None
    abandon_at: float | None = None
    """Set once it has been told to stop."""


class WorkerSet:
    """Starts workers, reports their exits, and stops those that leave an elastic job."""

    def __init__(
        self, spec: JobSpec, supervisor: Supervisor, hosts: HostSet, record_client: RecordClient
    ) -> None:
        self.running: dict[int, _RunningWorker] = {}
        self.last_status: int | None = None
        """That of the last worker to end."""
        self.first_failed: int | None = None
        """Our first rank to fail, unless the record already told of another's."""
        self._spec = spec
        self._supervisor = supervisor
        self._hosts = hosts
        self._record_client = record_client
        self._seen: set[int] = set()
        self._input = LauncherInput()

    def follow_record(self) -> None:
        self._report_exits()
        record = self._record_client.record
        if not record.policy.is_fixed:
            self._seen &= record.workers.keys()
            self._start_new(record)
            for worker_id, running in list(self.running.items()):
                self._stop_if_unwanted(record, worker_id, running)
        elif not self._seen:  # Its ranks start together, and are stopped with their agents.
            self._start_new(record)

    def forget_all(self) -> None:
        """For a restart of a fixed job, once the agents have stopped."""
        for collection in (self.running, self._seen, self._supervisor.exited):
            collection.clear()
        self.first_failed = None

    def _report_exits(self) -> None:
        exits: list[Exited] = []
        for process in self._supervisor.exited:
            if running := self.running.pop(process.id, None):
                assert process.status is not None
                self.last_status = process.status
                exits.append(Exited(process.id, process.status))
                if not self._spec.policy.is_fixed:
                    self._clean_up_after(exits[-1], running)
        self._supervisor.exited.clear()
        if exits and self._spec.policy.is_fixed:
            if self.first_failed is None and self._record_client.record.first_failed is None:
                self.first_failed = next((each.worker for each in exits if each.status), None)
            # A fixed job's ranks do not read the record, so tell those that are still joining.
            ranks = [each.worker for each in exits]
            self._record_client.store.submit(lambda store: mark_exited(store, *ranks))
        if exits:
            self._record_client.send(*exits)

    def _clean_up_after(self, exited: Exited, running: _RunningWorker) -> None:
        if running.stop is not None:
            running.stop.cancel()
            if exited.status and running.abandon_at is None:  # The record no longer cares.
                name, how = running.agent.host.name, describe_status(exited.status)
                self._supervisor.console.warn(f"worker {exited.worker} on {name} {how}")
        running.agent.send("stop_worker", worker=exited.worker)  # For what it left behind.

    def _stop_if_unwanted(self, record: JobRecord, worker_id: int, running: _RunningWorker) -> None:
        worker, loop = record.workers.get(worker_id), asyncio.get_running_loop()
        if running.agent.failure:
            del self.running[worker_id]
        elif running.abandon_at is not None and time.monotonic() > running.abandon_at:
            del self.running[worker_id]
            self._supervisor.console.warn(f"worker {worker_id} did not end after SIGKILL")
            self._record_client.send(Exited(worker_id, 1))
        elif worker is not None and worker.should_run:
            running.was_member |= worker.status is WorkerStatus.MEMBER
        else:
            delay = _TRACEBACK_GRACE * running.was_member
            is_detached = worker is not None and worker.status is WorkerStatus.DETACHED
            if is_detached and not (record.outcome and record.outcome.status):
                delay = min(record.policy.join_timeout, 1e9)
            if running.stop is None or running.stop.when() > loop.time() + delay:
                if running.stop is not None:
                    running.stop.cancel()
                name = str(worker or "a worker")
                running.stop = loop.call_later(delay, self._stop, worker_id, running, name)

    def _stop(self, worker_id: int, running: _RunningWorker, name: str) -> None:
        if running.was_member:
            self._supervisor.console.warn(f"stopping {name}, which has left the job")
        running.agent.send("stop_worker", worker=worker_id)
        grace = self._supervisor.options.grace_period()
        running.abandon_at = time.monotonic() + grace + _KILL_TIMEOUT

    def _start_new(self, record: JobRecord) -> None:
        everyone = record.all_workers()
        members: list[WorkerEntry] = []
        joiners: list[WorkerEntry] = []
        for worker in everyone:
            if worker.launcher != self._record_client.launcher or worker.id in self._seen:
                continue
            if worker.should_run and worker.host in self._hosts.ready:
                self._seen.add(worker.id)
                (joiners if worker.is_joiner else members).append(worker)
            elif worker.status in (WorkerStatus.DETACHED, WorkerStatus.DISMISSED):
                self._seen.add(worker.id)
                self._record_client.send(Exited(worker.id, 0))
        if members:
            peers = everyone if record.policy.is_fixed else record.live_members
            self._start(record, members, peers)
        if joiners:
            self._start(record, joiners, record.staying)

    def _start(
        self, record: JobRecord, workers: Sequence[WorkerEntry], peers: Sequence[WorkerEntry]
    ) -> None:
        """Starts `workers`, which are told that the job consists of `peers`."""
        options, spec, ready = self._supervisor.options, self._spec, self._hosts.ready
        arguments = options.arguments
        if record.policy.is_fixed and record.restarts and options.auto_recover:
            arguments = arguments_after(arguments, record.progress)
        job_environ = job_variables(options, spec, record, peers)
        local_ranks: defaultdict[str, dict[int, int]] = defaultdict(dict)
        for peer in peers:
            local_ranks[peer.host][peer.id] = len(local_ranks[peer.host])
        host_ranks = {name: str(number) for number, name in enumerate(local_ranks)}
        own_hosts = self._record_client.own_hosts
        local_hosts = [name for name in own_hosts if name in ready and not ready[name].is_remote]
        for worker in workers:
            agent, url = ready[worker.host], spec.url
            if relay_port := agent.ready["relay_port"]:
                url = f"tcp://{join_address(loopback(options.family), relay_port)}"
            rank, size = record.expected_place(worker)
            job = Job(
                rank=rank,
                size=size,
                host=agent.ready["address"],
                port=worker.port if spec.ports else 0,
                job_id=spec.job_id,
                secret=spec.secret,
                rendezvous=url,
                local_rank=local_ranks[worker.host][worker.id],
                local_size=len(local_ranks[worker.host]),
            )
            # Pretend hosts share this machine's CPUs.
            sharing = [worker.host] if agent.is_remote else local_hosts
            neighbours = sum(len(local_ranks[name]) for name in sharing)
            worker_environ = worker_variables(options, spec, agent, job, worker.slot, neighbours)
            label = f"{worker.host}.{job.port or worker.id}"
            environ = agent.variables | job_environ | worker_environ
            environ["GROUP_RANK"] = environ["NODE_RANK"] = host_ranks[worker.host]
            process = WorkerProcess(worker.id, label, arguments, environ)
            if worker.id == options.input_rank:
                process.input = self._input
            if not record.policy.is_fixed:
                process.environment |= RecordStore.worker_environ(record, worker)
                if job.port:  # Another worker may have this port later.
                    process.log_name = f"{label}@{record.version + worker.is_joiner}"
            if options.affinity:
                process.cpus = _cpus_of(record, worker, sharing, agent.info["cpus"])
            self.running[worker.id] = _RunningWorker(agent)
            agent.start(process)


def _cpus_of(
    record: JobRecord, worker: WorkerEntry, sharing: Sequence[str], cpus: Sequence[int]
) -> list[int]:
    """A worker's part of `cpus`, which are divided among all slots of the hosts in `sharing`."""
    own = {host.name: host.slots for host in record.hosts if host.launcher == worker.launcher}
    slots = {name: min(own[name], record.policy.max_size) for name in sharing}
    slots[worker.host] = max(slots[worker.host], worker.slot + 1)
    before = sum(slots[name] for name in sharing[: sharing.index(worker.host)])
    return cpus_for(before + worker.slot, sum(slots.values()), cpus)
