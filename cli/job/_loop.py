"""A job from one launcher's start to its end, whether fixed or elastic."""

import contextlib
import errno
import math
import os
import signal
import time

from kungfu.cli._errors import LaunchError
from kungfu.cli._supervisor import PREEMPTED, Supervisor
from kungfu.cli.agent import explain_limit
from kungfu.cli.job._auto_recover import ProgressMonitor, restart_or_finish
from kungfu.cli.job._host_set import HostSet
from kungfu.cli.job._joining import JobJoiner, serve_store, waiting_advice
from kungfu.cli.job._record_client import RecordClient
from kungfu.cli.job._spec import JobSpec, make_spec
from kungfu.cli.job._stalls import report_stalls, stopped_workers
from kungfu.cli.job._worker_set import WorkerSet
from kungfu.cli.store import serve_status
from kungfu.cluster.membership import Drain, Event, Finish, JobRecord, Outcome, Withdraw, blame
from kungfu.cluster.rendezvous import forget_reports, lost_reports
from kungfu.native.formatting import count_text

# How long a launcher that leaves tries to get that into the record.
_WITHDRAW_TIMEOUT = 2.0
# How long the record stays for other launchers to read how the job ended.
_STORE_CLOSING = 10.0
# A host that has yet to come is usually only a moment behind.
_WAITING_NOTICE_AFTER = 1.0
# After a rank fails, the others have this long to notice and to say what they saw.
_REPORT_GRACE = 2.0
# Each launcher then has to get their exits into the record.
_GRACE_PER_LAUNCHER = 0.01


async def run_job(supervisor: Supervisor) -> None:
    """Starts the hosts' agents, offers the hosts to the record, and runs workers to the end."""
    options, console = supervisor.options, supervisor.console
    spec = await supervisor.run_in_thread(lambda: make_spec(options))
    if spec is None:
        return console.warn(f"-np {options.size} leaves no worker for this host")
    console.print_summary()
    if options.auto_recover and options.is_elastic:
        console.warn("an elastic job ignores -auto-recover. See -max-restarts")
    async with contextlib.AsyncExitStack() as stack:
        await serve_store(stack, spec, options)
        configs = None
        if options.config_url or options.config_port or options.debug_port:
            from kungfu.cli.job._config_follower import ConfigFollower  # HTTP is slow to import.

            configs = ConfigFollower(spec, supervisor)
            await configs.serve(stack)
        hosts = HostSet(spec, supervisor)
        # Workers that outlived the store would fill the screen with errors about it.
        stack.push_async_callback(supervisor.stop)
        stack.callback(hosts.close)
        if options.discovery_script:
            await hosts.start_discovered(options.discovery_script, stack)
        else:
            await hosts.start_listed()
        joiner = JobJoiner(spec, supervisor, hosts.offers())
        record_client = hosts.record_client = await joiner.join(stack)
        if options.once and record_client.record.has_finished and not record_client.own_hosts:
            return console.warn(f"the job {spec.job_id!r} has already finished (-once)")
        if configs is not None:
            configs.follow(stack, record_client)
        loop = _JobLoop(spec, supervisor, hosts, record_client)
        stack.callback(supervisor.spawn(report_stalls(supervisor, record_client)).cancel)
        if spec.policy.is_fixed and spec.may_create:
            stack.callback(supervisor.spawn(loop.handle_failures()).cancel)
        try:
            if supervisor.timeline is not None:
                supervisor.timeline.begin(f"{spec.job_id}/{record_client.record.token}")
            await serve_status(stack, supervisor, spec.access)
            await loop.run()
        except LaunchError as error:
            await loop.leave(error)
            raise
        await loop.leave(None)


def _raise_if_out_of_descriptors() -> None:
    """The store would leave ranks waiting to connect."""
    try:
        os.close(os.dup(2))
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise LaunchError(f"the launcher is {explain_limit(error)}") from None


class _JobLoop:
    """Acts on each change to the record, the hosts and the workers."""

    def __init__(
        self, spec: JobSpec, supervisor: Supervisor, hosts: HostSet, record_client: RecordClient
    ) -> None:
        self._spec = spec
        self._supervisor = supervisor
        self._options = supervisor.options
        self._console = supervisor.console
        self._hosts = hosts
        self._record_client = record_client
        self._workers = WorkerSet(spec, supervisor, hosts, record_client)
        self._is_fixed = spec.policy.is_fixed
        self._is_leaving = False
        self._has_left = False
        self._was_signalled = False
        self._leave_by = math.inf
        self._waiting_notice_at = time.monotonic() + _WAITING_NOTICE_AFTER
        record = record_client.record
        self._last_loss = record.last_failed_version, record.last_failure
        self._recoveries = 0
        record_client.on_record.append(self._count_recoveries)

    async def run(self) -> None:
        """Returns once this launcher's part has ended well. Otherwise raises `LaunchError`."""
        supervisor, client = self._supervisor, self._record_client
        if not self._is_fixed:
            supervisor.on_sigterm = self._on_sigterm
        elif self._options.rendezvous:  # An earlier job may have had this id.
            await self._forget_reports(exits=False)
        try:
            while True:
                while self._is_fixed and not (client.record.is_running or client.record.outcome):
                    await self._await_fixed_start()
                changed = supervisor.changed
                if self._step():
                    return self._raise_if_failed()
                await supervisor.wait_unless_aborted(changed.is_set, 1.0)
        finally:
            supervisor.on_sigterm = None

    async def leave(self, error: LaunchError | None) -> None:
        """Withdraws from the job, which fails with `error` if it cannot do without us."""
        client, supervisor = self._record_client, self._supervisor
        keeps_record = self._spec.server or (self._is_fixed and self._spec.may_create)
        job_needs_us = keeps_record or (self._is_fixed and client.record.has_begun)
        events: list[Event] = [Withdraw(client.launcher, reason=str(error or "its launcher left"))]
        if error and (job_needs_us or not client.other_launchers):
            where = f"{self._spec.own_hosts[0].host.name}: " if self._is_fixed else ""
            events.insert(0, Finish(error.status, f"{where}{error}"))
        self._hosts.close()
        supervisor.begin_stopping()
        client.send(*events)
        await supervisor.wait(lambda: client.is_settled or client.is_cut_off, _WITHDRAW_TIMEOUT)
        if keeps_record:
            # One that is cut off just now would take a job that ended well for a failed one.
            linger = _STORE_CLOSING if error else max(_STORE_CLOSING, self._options.longest_silence)
            await supervisor.wait(lambda: not client.other_launchers or client.is_cut_off, linger)
        await supervisor.stop()

    def _step(self) -> bool:
        """Acts on the present state. Returns whether this launcher's part is over."""
        client, workers = self._record_client, self._workers
        workers.follow_record()
        record = client.record
        self._was_signalled |= any(a.is_asked_to_leave for a in self._hosts.ready.values())
        if (workers.running or not client.is_settled) and time.monotonic() > self._leave_by:
            self._give_up_leaving()
        if self._is_fixed and self._spec.server and not record.outcome:
            _raise_if_out_of_descriptors()
        if record.outcome:
            self._supervisor.is_preempted |= record.outcome.reason.endswith(PREEMPTED)
            serves_others = self._serves_others and not record.outcome.status
            return self._is_fixed or not (workers.running or record.savers or serves_others)
        if not self._is_leaving:
            self._hosts.send_offers(client)
        if not client.is_settled:
            return False
        self._say_if_waiting()
        if self._is_leaving:
            return not (client.own_hosts or workers.running or self._stays_for_store())
        self._raise_if_dropped()
        if self._has_no_workers_left():
            self._console.info("no worker is left here. To wait for more, use -k")
            self._drain()
        return False

    @property
    def _serves_others(self) -> bool:
        return bool(self._spec.server and self._record_client.other_launchers)

    def _raise_if_dropped(self) -> None:
        if self._hosts.offered.keys() - self._record_client.own_hosts:
            limit = self._record_client.record.policy.heartbeat_timeout
            is_own = self._options.heartbeat_timeout
            setting = "-heartbeat-timeout" if is_own else "see KUNGFU_LINK_TIMEOUT"
            raise LaunchError(
                f"the job went on without this launcher, which was silent for {limit:g}s "
                f"({setting}). Run it again to rejoin"
            )

    def _raise_if_failed(self) -> None:
        record = self._record_client.record
        if record.outcome and record.outcome.status:
            raise LaunchError(record.outcome.reason, record.outcome.status)
        if self._options.once and not record.has_finished:
            # To a scheduler such as Kubernetes, one pod's success is the whole job's.
            raise LaunchError("left before the job had finished (-once)", 128 + signal.SIGTERM)
        if self._is_fixed or (record.outcome is None and self._record_client.other_launchers):
            return
        all_left_on_signal = record.outcome and not record.members and not record.was_stopped
        we_left_on_signal = self._was_signalled and not self._has_left and not record.is_closing
        if all_left_on_signal or we_left_on_signal:
            raise LaunchError("the job's last workers left after SIGTERM", 128 + signal.SIGTERM)

    # Fixed jobs

    async def handle_failures(self) -> None:
        """The first launcher ends the job at a failure, or restarts it."""
        supervisor, client = self._supervisor, self._record_client
        monitor = ProgressMonitor(supervisor, client) if self._options.auto_recover else None
        while True:
            await supervisor.wait(lambda: client.record.is_running)
            stuck = await monitor.find_stuck_batch() if monitor else None
            failure = stuck or await self._find_culprit()
            if supervisor.aborted:  # The ranks may have died of the same signal.
                return
            if monitor:
                client.send(await monitor.restart_or_finish(failure))
            else:
                client.send(restart_or_finish(self._options, client.record, failure))
            await supervisor.wait(lambda: not client.record.is_running)

    async def _find_culprit(self) -> Outcome:
        """Waits for a rank to fail, and for the others' reports.

        `decide` cannot assign blame: the reports have keys of their own, and take time to arrive.
        """
        supervisor, client = self._supervisor, self._record_client
        hosts = [placed.host.name for placed in self._spec.hosts for _ in placed.ranks]
        await supervisor.wait(lambda: client.record.first_failed is not None)
        grace = _REPORT_GRACE + _GRACE_PER_LAUNCHER * len(client.other_launchers)
        await supervisor.wait(lambda: len(client.record.exits) == len(hosts), grace)
        # A rank reports whom it lost before it exits, so the exits are read first.
        record, ours = client.record, self._workers.first_failed
        # Launchers' reports may arrive out of order, so prefer the order that we saw ourselves.
        first = ours if ours in record.exits else record.first_failed
        assert first is not None
        lost = await client.store.attempt(lost_reports, 1.0) or {}
        stopped = await stopped_workers(supervisor) if len(record.exits) < len(hosts) else {}
        # Other libraries report nothing when they time out, and nor does a message.
        own = [agent.workers[first] for agent in supervisor.agents if first in agent.workers]
        if stopped and not lost.get(first) and all(worker.was_waiting for worker in own):
            lost[first] = tuple(stopped)
        return blame(first, record.exits, lost, hosts, stopped)

    async def _await_fixed_start(self) -> None:
        """Waits for the other hosts. For a restart, first makes our own ready anew."""
        client, hosts = self._record_client, self._hosts

        def missing() -> list[str]:
            if hosts.restarts < client.record.restarts or client.record.outcome:
                return []
            self._raise_if_dropped()
            return client.record.missing_hosts

        if hosts.restarts < client.record.restarts:
            hosts.restarts = client.record.restarts
            await self._supervisor.stop()  # With the agents goes all that the ranks started.
            self._workers.forget_all()
            await self._forget_reports(exits=True)
            await hosts.start_listed()
            hosts.send_offers(client)
        await self._supervisor.wait_for_hosts(missing, waiting_advice(self._spec))

    async def _forget_reports(self, *, exits: bool) -> None:
        ranks = [rank for placed in self._spec.own_hosts for rank in placed.ranks]
        client = self._record_client.store
        await client.call(lambda store: forget_reports(store, ranks, exits=exits))

    # Elastic jobs

    def _count_recoveries(self, record: JobRecord) -> None:
        (version, failure), limit = self._last_loss, self._options.reset_limit
        is_newer = record.last_failed_version > version
        if is_newer and record.last_failure and record.last_failure != failure:
            self._last_loss = record.last_failed_version, record.last_failure
            self._recoveries += 1
            if limit is not None and self._recoveries > limit:
                status, reason = record.last_failure
                reason += f". No recovery: -reset-limit is {limit}"
                self._record_client.send(Finish(status, reason))

    def _say_if_waiting(self) -> None:
        record = self._record_client.record
        if not (self._is_fixed or record.next_id) and time.monotonic() > self._waiting_notice_at:
            self._waiting_notice_at = math.inf
            self._console.warn(
                f"waiting for more launchers: the job has {count_text(record.slots, 'slot')} and "
                f"starts with {count_text(record.size)}"
                if record.size
                else "waiting for a config, or for kungfu-ctl resize"
            )

    def _has_no_workers_left(self) -> bool:
        """Whether our last worker is gone under -w. A launcher then ends, as KungFu's does."""
        options, client = self._options, self._record_client
        if not options.watch or options.keep or self._spec.server or self._workers.last_status != 0:
            return False
        record = client.record
        has_workers = any(w.launcher == client.launcher for w in record.workers.values())
        return bool(record.live_members) and not has_workers and not record.is_closing

    def _on_sigterm(self) -> None:
        if self._leave_by == math.inf:
            self._console.warn("got SIGTERM: the workers here leave at their next commit")
            self._was_signalled = True
            self._leave_by = time.monotonic() + (self._options.leave_timeout or 1e9)
            self._drain()

    def _drain(self) -> None:
        self._is_leaving = True
        self._record_client.send(Drain(self._record_client.launcher))

    def _give_up_leaving(self) -> None:
        limit = self._options.leave_timeout
        reason = f"the workers had not left {limit:g}s after SIGTERM (-leave-timeout)"
        if not self._serves_others:
            raise LaunchError(reason)
        self._leave_by = 1e18  # Finite, since infinity means that no SIGTERM has come.
        self._record_client.send(Withdraw(self._record_client.launcher, reason=reason))

    def _stays_for_store(self) -> bool:
        """Whether this launcher, whose workers have left, is needed by others. It says so once."""
        if not self._serves_others:
            return False
        if not self._has_left:
            self._has_left, self._supervisor.on_sigterm = True, None
            self._console.warn(
                "the workers here have left, but this launcher serves the job's store, so it "
                "stays. Another SIGTERM stops the whole job"
            )
        return True
