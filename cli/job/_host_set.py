"""This launcher's hosts: finding them, making each ready, again after a loss, and letting it go."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import Sequence

from kungfu.cli._errors import LaunchError
from kungfu.cli._supervisor import Supervisor
from kungfu.cli.flags import LaunchOptions
from kungfu.cli.hosts import (
    HostAgent,
    PlacedHost,
    addresses_on_interfaces,
    discover_hosts,
    leave_loopback,
)
from kungfu.cli.job._environment import differing_variables, user_variables
from kungfu.cli.job._record_client import RecordClient
from kungfu.cli.job._spec import JobSpec, locate
from kungfu.cluster.hosts import Host
from kungfu.cluster.membership import Event, HostOffer, Offer, Resize, Withdraw
from kungfu.native.formatting import count_text
from kungfu.transport.addresses import is_local, is_loopback, loopback

_SHORTEST_PAUSE = 1.0
_FORGIVEN_AFTER = 600.0
_FIRST_PORT = 10000
_SCRIPT_TIMEOUT = 60.0


class HostSet:
    """A fixed job fails with any of its hosts. In an elastic one, a task looks after each."""

    def __init__(self, spec: JobSpec, supervisor: Supervisor) -> None:
        self.record_client: RecordClient | None = None
        """Set once this launcher is in the job."""
        self.ready: dict[str, HostAgent] = {}
        self.offered: dict[str, HostOffer] = {}
        """What `offers` last returned."""
        self.restarts = 0
        """The restart of a fixed job for which they are ready."""
        self._spec = spec
        self._supervisor = supervisor
        self._options = supervisor.options
        self._listed = {placed.host.name: placed for placed in spec.own_hosts}
        self._untried: set[str] = set()  # The hosts whose first attempt has not ended.
        self._said_to_differ: set[str] = set()
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def start_discovered(self, script: str, stack: contextlib.AsyncExitStack) -> None:
        """Follows `script` until `stack` closes. Returns once there are enough slots to start."""
        supervisor = self._supervisor
        task = supervisor.spawn(self._follow_script(script))
        stack.push_async_callback(asyncio.wait, [task], timeout=5.0)
        stack.callback(task.cancel)

        def missing() -> list[str]:
            needed = 1 if self._spec.accepts_launchers else self._options.size
            short = needed - sum(offer.slots for offer in self.offers())
            return [count_text(short, "more slot")] if short > 0 else []

        await supervisor.wait_for_hosts(missing, "Check what the host discovery script prints.")
        # The first workers start together, but one dead host must not hold up the others for long.
        await supervisor.wait_unless_aborted(lambda: not self._untried, 5.0)

    async def start_listed(self) -> None:
        """Readies the hosts of the command line, all of which must work."""
        await self._make_ready(self._spec.own_hosts, is_essential=True)
        if not self._spec.policy.is_fixed:
            self._set_listed(self._spec.hosts)

    def offers(self) -> list[HostOffer]:
        first_port = self._spec.ports.start if self._spec.ports else _FIRST_PORT
        usable = {name: a.ready for name, a in self.ready.items() if not a.is_asked_to_leave}
        offers = {}
        for name, placed in self._listed.items():
            if ready := usable.get(name):
                slots, address, free_port = placed.host.slots, ready["address"], ready["free_port"]
                offers[name] = HostOffer(name, slots, first_port, address, free_port, self.restarts)
        if not offers and self.record_client and not self.record_client.other_launchers:
            # The state would leave with the last hosts, so they stay until another has it.
            offers = {name: offer for name, offer in self.offered.items() if name in usable}
        self.offered = offers
        return list(offers.values())

    def send_offers(self, record_client: RecordClient) -> None:
        """Tells the job of any change to the hosts."""
        before, offers = [*self.offered.values()], self.offers()
        if offers == before:
            return
        record, is_discovered = record_client.record, bool(self._options.discovery_script)
        events: list[Event] = [Offer(record_client.launcher, offers, grow=is_discovered)]
        slots = sum(offer.slots for offer in offers)
        if is_discovered and not record.members and 0 < record.size < slots:
            events.append(Resize(slots, fit=True))
        record_client.send(*events)

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _follow_script(self, script: str) -> None:
        supervisor, options, console = self._supervisor, self._options, self._supervisor.console
        known: list[Host] | None = None
        complaint = ""
        while True:
            try:
                listed = await discover_hosts(script, options.slots_per_host or 1, _SCRIPT_TIMEOUT)
                if known is None or set(listed) != set(known):
                    look_up = functools.partial(locate, listed, options, self._spec)
                    self._set_listed(await supervisor.run_in_thread(look_up))
                    if listed:
                        names = [f"{host.name}:{host.slots}" for host in listed]
                        console.info(f"discovered {', '.join(names)}")
                    else:
                        console.warn("the host discovery script lists no host. Waiting for one")
                known, complaint = listed, ""
            except LaunchError as error:
                if known is None or supervisor.aborted:
                    return supervisor.abort(str(error))
                if str(error) != complaint:
                    console.warn(f"{error}\nThe job keeps its hosts")
                complaint = str(error)
            await asyncio.sleep(options.discovery_interval)

    def _set_listed(self, hosts: Sequence[PlacedHost]) -> None:
        """Makes these the hosts of an elastic job."""
        self._listed = {placed.host.name: placed for placed in hosts if placed.is_ours}
        for name in self._listed:
            if name not in self._tasks:
                self._untried.add(name)
                self._tasks[name] = self._supervisor.spawn(self._keep_ready(name))
        self._supervisor.notify()

    async def _make_ready(self, hosts: Sequence[PlacedHost], is_essential: bool) -> None:
        """Starts their agents, and has each check its part before any worker starts."""
        supervisor, is_elastic = self._supervisor, not self._spec.policy.is_fixed
        agents = {p: supervisor.new_agent(p.host, p.is_remote) for p in hosts}
        try:
            for agent in agents.values():
                agent.is_essential = is_essential
            await supervisor.open_agents([*agents.values()])
            for placed, agent in agents.items():
                if self._options.network_interfaces:
                    interfaces = agent.info["interfaces"]
                    placed.addresses = addresses_on_interfaces(placed, interfaces, self._options)
                placed.addresses = placed.addresses or _address_seen_by_sshd(agent)
            if is_essential:
                leave_loopback(self._spec.hosts, self._options)
            for placed, agent in agents.items():
                self._prepare(placed, agent)
            await supervisor.wait_until_ready([*agents.values()])
            if is_elastic:
                self._check_reach([*agents.values()])
        except LaunchError:
            for agent in agents.values():
                agent.stop()
            raise
        for placed, agent in agents.items():
            self.ready[placed.host.name], agent.is_essential = agent, not is_elastic
            if is_elastic:
                agent.send("report_sigterm")

    def _prepare(self, placed: PlacedHost, agent: HostAgent) -> None:
        options, spec, relay = self._options, self._spec, None
        server = spec.server
        if server and placed.is_remote and (not options.rendezvous or is_loopback(server.host)):
            agent.connection.store_address = server.host, server.port
            relay = loopback(options.family)
        # In an elastic job that has started, the ports may be those of its own workers.
        is_new = self.record_client is None and not spec.accepts_launchers
        checked = min(placed.host.slots, options.size) if spec.policy.is_fixed or is_new else 0
        ports = (spec.ports or range(0))[:checked]
        directory = _remote_directory(options) if placed.is_remote else options.directory
        agent.prepare(directory, user_variables(options, agent), placed.addresses, ports, relay)
        names = differing_variables(agent) if placed.is_remote else []
        if not self._said_to_differ.issuperset(names):
            self._said_to_differ.update(names)
            fix = "Set" if options.forward_all else "Add -forward-env, or set"
            self._supervisor.console.warn(
                f"these variables differ between this machine and {placed.host.name}: "
                f"{', '.join(names)}. {fix} them for all workers with -x"
            )

    def _check_reach(self, agents: Sequence[HostAgent]) -> None:
        addresses = [agent.ready["address"] for agent in (*agents, *self.ready.values())]
        if any(map(is_loopback, addresses)) and not all(map(is_local, addresses)):
            raise LaunchError(
                f"{agents[-1].host.name} cannot join, because other machines cannot reach "
                f"{next(filter(is_loopback, addresses))}. List this machine by another address"
            )

    async def _keep_ready(self, name: str) -> None:
        """Uses the host for as long as it is listed, and tries it again after each failure."""
        supervisor, policy, failures = self._supervisor, self._spec.policy, 0
        while placed := self._listed.get(name):
            started = time.monotonic()
            try:
                await self._use(placed)
            except LaunchError as error:
                # A discovered host may be down, but the program must be there at the start.
                lacks_program = self.record_client is None and error.status in (126, 127)
                if supervisor.aborted or lacks_program:
                    return supervisor.abort(str(error), error.status)
                failures = 1 if time.monotonic() - started > _FORGIVEN_AFTER else failures + 1
                pause = max(policy.pause_after(failures), _SHORTEST_PAUSE)
                supervisor.console.warn(f"{error}\nTrying {name} in {pause:g}s")
                await asyncio.sleep(pause)
            if supervisor.aborted:
                return
        self._untried.discard(name)
        del self._tasks[name]
        supervisor.notify()

    async def _use(self, placed: PlacedHost) -> None:
        """Returns once the job has no more to do with the host. Raises if the host fails."""
        name, supervisor, limit = placed.host.name, self._supervisor, self._options.leave_timeout
        try:
            if name not in self.ready:
                await self._make_ready([placed], is_essential=False)
        finally:
            self._untried.discard(name)
            supervisor.notify()
        agent = self.ready[name]

        def is_over() -> bool:
            client = self.record_client
            is_listed = name in self._listed and not agent.is_asked_to_leave
            is_in_record = client and (not client.is_settled or name in client.own_hosts)
            return bool(agent.failure) or not (is_listed or name in self.offered or is_in_record)

        await supervisor.wait(lambda: is_over() or agent.is_asked_to_leave)
        if not await supervisor.wait(is_over, limit or None):
            agent.failure = LaunchError(f"it did not leave in {limit:g}s (-leave-timeout)")
        del self.ready[name]
        if self.record_client is not None and agent.failure:
            reason = str(agent.failure).split("\n")[0]
            self.record_client.send(Withdraw(self.record_client.launcher, name, reason))
        agent.stop()
        supervisor.notify()
        if agent.is_asked_to_leave:
            await supervisor.wait(lambda: name not in self._listed)
        elif agent.failure:
            raise agent.failure


def _remote_directory(options: LaunchOptions) -> str | None:
    if os.path.isabs(options.directory or ""):
        return options.directory
    try:
        here = os.getcwd()
    except FileNotFoundError:
        raise LaunchError("the working directory was deleted. Change to another one") from None
    # The path as the user typed it: where a link points often differs between hosts.
    with contextlib.suppress(OSError, KeyError):
        if os.path.isabs(os.environ["PWD"]) and os.path.samefile(os.environ["PWD"], here):
            here = os.environ["PWD"]
    return os.path.join(here, options.directory) if options.directory else here


def _address_seen_by_sshd(agent: HostAgent) -> list[str]:
    """The address of a host whose name only ssh's configuration knows."""
    fields = agent.info["environment"].get("SSH_CONNECTION", "").split()
    if len(fields) == 4:
        return [fields[2]]
    name = agent.host.name
    raise LaunchError(f"cannot resolve the host name {name}. List it as ADDRESS:SLOTS:{name}")
