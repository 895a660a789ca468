"""An elastic job from one launcher's start to its end."""

import asyncio
import contextlib
import signal
import time

from kungfu.cli._errors import LaunchError
from kungfu.cli._launch import DEFAULT_PORT
from kungfu.cli.flags._options import Options
from kungfu.cli.hosts._startup import describe_start
from kungfu.cli.hosts._supervisor import Supervisor
from kungfu.cli.job._blame import Verdict
from kungfu.cli.job._config_follower import Configs
from kungfu.cli.job._debug_server import DebugServer
from kungfu.cli.job._discovery import follow_discovery
from kungfu.cli.job._host_set import Fleet
from kungfu.cli.job._joining import Entry
from kungfu.cli.job._record_client import Link
from kungfu.cli.job._spec import make_plan
from kungfu.cli.job._worker_set import Crew
from kungfu.cli.store._local_jobs import Access
from kungfu.cli.store._status_server import open_desk
from kungfu.cluster.membership import (
    Drain,
    Event,
    Finish,
    HostOffer,
    JobRecord,
    Offer,
    Resize,
    Withdraw,
    count,
)

_LAST_WORD = 2.0
# How long the store stays up for other launchers to stop their part of a failed job.
_STORE_CLOSING = 10.0
# A host that has yet to come is usually only a moment behind.
_WORTH_SAYING = 1.0


async def run_elastic(options: Options, supervisor: Supervisor) -> Verdict:
    plan = await supervisor.off_the_loop(lambda: make_plan(options))
    describe_start(options, supervisor.console)
    if options.auto_recover:
        supervisor.console.warn("an elastic job ignores -auto-recover. See -max-restarts")
    async with contextlib.AsyncExitStack() as stack:
        entry = Entry(plan, supervisor)
        await entry.serve(stack)
        configs, debug = Configs(plan, supervisor), DebugServer()
        await configs.serve(stack)
        if options.debug_port:
            await debug.serve(stack, plan.loopback, options.debug_port)
        fleet = Fleet(plan, supervisor, entry.server)
        # Workers that outlived the store would fill the screen with errors about it.
        stack.push_async_callback(supervisor.stop)
        stack.callback(fleet.close)
        if script := options.discovery_script:
            discovery = supervisor.spawn(follow_discovery(script, plan, supervisor, fleet))
            stack.push_async_callback(asyncio.wait, [discovery])
            stack.callback(discovery.cancel)
        else:
            fleet.list_hosts(plan.sites)
        await _wait_for_first_hosts(supervisor, fleet, 1 if plan.is_open else options.size)
        port = entry.server.port if entry.server else options.port or DEFAULT_PORT
        offered = fleet.offers()
        link = fleet.link = await entry.enter(stack, offered)
        configs.follow(stack, entry, link, port)
        if options.debug_port:
            debug.follow(link, port)
        crew = Crew(plan, supervisor, fleet, link, port)
        job = _Job(supervisor, fleet, link, crew, offered, entry.server is not None)
        try:
            if supervisor.timeline is not None:
                supervisor.timeline.begin(f"{plan.job_id}/{link.record.token}")
            await open_desk(stack, supervisor, Access(plan.url, plan.job_id, plan.secret))
            verdict = await job.run()
        except LaunchError as error:
            verdict = Verdict(error.status, str(error))
        fleet.close()
        await job.leave(verdict)
        return verdict


async def _wait_for_first_hosts(supervisor: Supervisor, fleet: Fleet, slots: int) -> None:
    if not supervisor.options.discovery_script:
        advice = "Check that it is up, and that ssh logs in to it without a prompt."
        return await supervisor.wait_for_hosts(lambda: sorted(fleet.untried), advice)

    def missing() -> list[str]:
        short = slots - sum(offer.slots for offer in fleet.offers())
        return [count(short, "more slot")] if short > 0 else []

    await supervisor.wait_for_hosts(missing, "Check what the host discovery script prints.")
    # The first workers start together, but one dead host must not hold up the others for long.
    await supervisor.wait_unless_aborted(lambda: not fleet.untried, 5.0)


class _Job:
    def __init__(
        self,
        supervisor: Supervisor,
        fleet: Fleet,
        link: Link,
        crew: Crew,
        offered: list[HostOffer],
        serves_store: bool,
    ) -> None:
        self._supervisor = supervisor
        self._options = supervisor.options
        self._fleet = fleet
        self._link = link
        self._crew = crew
        self._offered = offered
        self._serves_store = serves_store
        self._is_leaving = False
        self._has_left = False
        self._was_signalled = False
        self._leave_by = float("inf")
        self._say_waiting_at = time.monotonic() + _WORTH_SAYING
        self._last_loss = link.record.broken, link.record.last_failure
        self._recoveries = 0
        link.on_record.append(self._count_recoveries)

    async def run(self) -> Verdict:
        supervisor = self._supervisor
        supervisor.on_sigterm = self._on_sigterm
        try:
            while (verdict := self._step()) is None:
                await supervisor.wait_for_change(1.0)
        finally:
            supervisor.on_sigterm = None
        return verdict

    async def leave(self, verdict: Verdict) -> None:
        link, supervisor = self._link, self._supervisor
        events: list[Event] = [Withdraw(link.agent, reason=verdict.message or "its launcher left")]
        if verdict.status and (self._serves_store or not link.other_agents):
            events.insert(0, Finish(verdict.status, verdict.message))
        supervisor.begin_stopping()
        link.send(*events)
        await supervisor.wait(lambda: link.is_settled or link.is_cut_off, _LAST_WORD)
        if self._serves_store:
            await supervisor.wait(lambda: not link.other_agents, _STORE_CLOSING)
        await supervisor.stop()

    def _step(self) -> Verdict | None:
        """Acts on the present state. Returns a verdict once this launcher's part is over."""
        link, record = self._link, self._link.record
        self._crew.follow(record)
        self._was_signalled |= any(b.is_asked_to_leave for b in self._fleet.ready.values())
        if (self._crew.running or not link.is_settled) and time.monotonic() > self._leave_by:
            self._give_up_leaving()
        if record.outcome:
            is_needed = self._serves_store and link.other_agents and not record.outcome.status
            return None if self._crew.running or record.savers or is_needed else self._verdict()
        if not self._is_leaving:
            self._offer_hosts()
        if not link.is_settled:
            return None
        self._say_if_waiting()
        own = {site.name for site in record.sites if site.agent == link.agent}
        if self._is_leaving:
            return None if own or self._crew.running else self._after_leaving()
        if any(offer.name not in own for offer in self._offered):
            return Verdict(
                1,
                "the job went on without this launcher, which was silent for "
                f"{record.policy.beat_timeout:g}s (-heartbeat-timeout). Run it again to rejoin",
            )
        if self._has_run_out():
            self._supervisor.console.info("no worker is left here. To wait for more, use -k")
            self._drain()
        return None

    def _offer_hosts(self) -> None:
        offers, record = self._fleet.offers(), self._link.record
        if offers == self._offered:
            return
        self._offered, is_discovered = offers, bool(self._options.discovery_script)
        events: list[Event] = [Offer(self._link.agent, offers, grow=is_discovered)]
        slots = sum(offer.slots for offer in offers)
        if is_discovered and not record.members and 0 < record.size < slots:
            events.append(Resize(slots, fit=True))
        self._link.send(*events)

    def _count_recoveries(self, record: JobRecord) -> None:
        (broken, failure), limit = self._last_loss, self._options.reset_limit
        if record.broken > broken and record.last_failure and record.last_failure != failure:
            self._last_loss = record.broken, record.last_failure
            self._recoveries += 1
            if limit is not None and self._recoveries > limit:
                status, reason = record.last_failure
                self._link.send(Finish(status, f"{reason}. No recovery: -reset-limit is {limit}"))

    def _say_if_waiting(self) -> None:
        record = self._link.record
        if not record.next_id and time.monotonic() > self._say_waiting_at:
            self._say_waiting_at = float("inf")
            self._supervisor.console.warn(
                f"waiting for more launchers: the job has {count(record.slots, 'slot')} and "
                f"starts with {count(record.size)}"
                if record.size
                else "waiting for a config, or for kungfu-ctl resize"
            )

    def _has_run_out(self) -> bool:
        """Under -w, a launcher ends with its last worker, as KungFu's does."""
        options, record = self._options, self._link.record
        if not options.watch or options.keep or self._serves_store or self._crew.last_status != 0:
            return False
        has_workers = any(worker.agent == self._link.agent for worker in record.workers.values())
        return bool(record.ranked) and not has_workers and not record.is_closing

    def _on_sigterm(self) -> None:
        if self._leave_by == float("inf"):
            self._supervisor.console.warn(
                "got SIGTERM: the workers here leave at their next commit"
            )
            self._was_signalled = True
            self._leave_by = time.monotonic() + (self._options.leave_timeout or 1e9)
            self._drain()

    def _drain(self) -> None:
        self._is_leaving = True
        self._link.send(Drain(self._link.agent))

    def _give_up_leaving(self) -> None:
        limit = self._options.leave_timeout
        reason = f"the workers had not left {limit:g}s after SIGTERM (-leave-timeout)"
        if not (self._serves_store and self._link.other_agents):
            raise LaunchError(reason)
        self._leave_by = 1e18
        self._link.send(Withdraw(self._link.agent, reason=reason))

    def _after_leaving(self) -> Verdict | None:
        if not self._link.other_agents:
            return self._verdict()
        if not self._serves_store:
            return Verdict(0)
        if not self._has_left:
            self._has_left, self._supervisor.on_sigterm = True, None
            self._supervisor.console.warn(
                "the workers here have left, but this launcher serves the job's store, so it "
                "stays. Another SIGTERM stops the whole job"
            )
        return None

    def _verdict(self) -> Verdict:
        record = self._link.record
        if record.outcome and record.outcome.status:
            return Verdict(*record.outcome)
        is_deserted = record.outcome and not record.members and record.places != []
        if is_deserted or (self._was_signalled and not self._has_left and not record.is_closing):
            return Verdict(128 + signal.SIGTERM, "the job's last workers left after SIGTERM")
        return Verdict(0)
