"""This launcher's hosts: reaching each one, reaching it again after a loss, and letting it go."""

import asyncio
import time
from collections.abc import Sequence

from kungfu.cli._errors import LaunchError
from kungfu.cli._launch import address_seen_by_sshd, working_directory
from kungfu.cli.hosts._host_agent import Machine
from kungfu.cli.hosts._placement import Site, addresses_on_interfaces
from kungfu.cli.hosts._startup import LOGINS_AT_ONCE, prepare
from kungfu.cli.hosts._supervisor import Supervisor
from kungfu.cli.job._blame import Verdict
from kungfu.cli.job._environment import chosen_by_user, search_path
from kungfu.cli.job._record_client import Link
from kungfu.cli.job._spec import Plan
from kungfu.cluster.membership import HostOffer, Withdraw
from kungfu.cluster.stores import StoreServer
from kungfu.transport.addresses import is_local, is_loopback

_QUICK_RETRIES = 2
_QUICK_PAUSE = 1.0
_FORGIVEN_AFTER = 600.0


class Berth(Machine):
    """A host whose failure is its own, not the job's."""

    failure: Verdict | None = None

    def _fail(self, reason: str, status: int = 1) -> None:
        self.failure = self.failure or Verdict(status, reason)
        self._supervisor.notify()

    def _describe(self) -> str:
        return self.host.name


class Fleet:
    def __init__(self, plan: Plan, supervisor: Supervisor, server: StoreServer | None) -> None:
        self.link: Link | None = None
        self.ready: dict[str, Berth] = {}
        self.untried: set[str] = set()
        """The hosts whose first attempt has not ended."""
        self._plan = plan
        self._supervisor = supervisor
        self._options = supervisor.options
        self._server = server
        self._listed: dict[str, Site] = {}
        self._offered: dict[str, HostOffer] = {}
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._logins = asyncio.Semaphore(LOGINS_AT_ONCE)

    def list_hosts(self, sites: Sequence[Site]) -> None:
        self._listed = {site.host.name: site for site in sites if site.ours}
        for name in self._listed:
            if name not in self._keepers:
                self.untried.add(name)
                self._keepers[name] = self._supervisor.spawn(self._keep(name))
        self._supervisor.notify()

    def offers(self) -> list[HostOffer]:
        first_port = self._plan.ports.start if self._plan.ports else 10000
        usable = {name for name, berth in self.ready.items() if not berth.is_asked_to_leave}
        offers = {
            name: HostOffer(name, site.host.slots, first_port)
            for name, site in self._listed.items()
            if name in usable
        }
        if not offers and self.link and not self.link.other_agents:
            # The state would leave with the last hosts, so they stay until they have an heir.
            offers = {name: offer for name, offer in self._offered.items() if name in usable}
        self._offered = offers
        return list(offers.values())

    def close(self) -> None:
        for task in self._keepers.values():
            task.cancel()

    async def _keep(self, name: str) -> None:
        supervisor, policy, failures = self._supervisor, self._plan.policy, 0
        while site := self._listed.get(name):
            berth, started = Berth(site.host, site.remote, supervisor), time.monotonic()
            supervisor.machines = [*(m for m in supervisor.machines if not m.closed), berth]
            try:
                await self._connect(berth, site)
                self.ready[name] = berth
            except LaunchError as error:
                berth.failure = Verdict(error.status, str(error))
            if berth.failure and self._is_fatal(berth.failure):
                return supervisor.abort(berth.failure)
            self.untried.discard(name)
            supervisor.notify()
            if name in self.ready:
                await self._use(berth)
            berth.stop()
            if berth.is_asked_to_leave:
                await supervisor.wait(lambda: name not in self._listed)
            elif berth.failure and not supervisor.aborted:
                failures = 1 if time.monotonic() - started > _FORGIVEN_AFTER else failures + 1
                cooldown = policy.cooldown * 2 ** min(failures - _QUICK_RETRIES - 1, 20)
                cooldown = min(cooldown, policy.longest_cooldown) * (failures > _QUICK_RETRIES)
                pause = max(cooldown, _QUICK_PAUSE)
                supervisor.console.warn(f"{berth.failure.message}\nTrying {name} in {pause:g}s")
                await asyncio.sleep(pause)
            if supervisor.aborted:
                return
        self.untried.discard(name)
        del self._keepers[name]
        supervisor.notify()

    def _is_fatal(self, failure: Verdict) -> bool:
        """Before the job starts, a host that the user named must work, and so must the program."""
        is_named = not self._options.discovery_script
        return self.link is None and (is_named or failure.status in (126, 127))

    async def _connect(self, berth: Berth, site: Site) -> None:
        options, plan = self._options, self._plan
        async with self._logins:
            await berth.open()
            await self._await_answer(berth, "facts")
        addresses = site.addresses or address_seen_by_sshd(berth)
        if options.network_interfaces:
            addresses = addresses_on_interfaces(site, berth.facts["interfaces"], options)
        chosen = chosen_by_user(options, berth.facts, site.remote)
        if self._server is not None:
            berth.connection.store_address = self._server.host, self._server.port
        # Elsewhere, the ports may be those of this job's own workers.
        is_checked = self.link is None and not plan.is_open
        prepare(
            berth,
            options,
            working_directory(options, site.remote),
            search_path({**berth.facts["environment"], **chosen}),
            addresses=addresses,
            ports=(plan.ports or [])[: min(site.host.slots, options.size) * is_checked],
            relay=plan.loopback if site.remote and not options.rendezvous else None,
        )
        await self._await_answer(berth, "ready")
        self._check_reach(berth)
        berth.send("report_sigterm")

    async def _await_answer(self, berth: Berth, answer: str) -> None:
        limit = self._options.start_timeout
        if not await self._supervisor.wait(
            lambda: berth.failure or getattr(berth, answer), limit or None
        ):
            raise LaunchError(f"{berth.host.name} gave no answer in {limit:g}s (-start-timeout)")
        if berth.failure:
            raise LaunchError(berth.failure.message, berth.failure.status)

    def _check_reach(self, berth: Berth) -> None:
        addresses = [other.ready["address"] for other in (berth, *self.ready.values())]
        if any(map(is_loopback, addresses)) and not all(map(is_local, addresses)):
            raise LaunchError(
                f"{berth.host.name} cannot join, because other machines cannot reach "
                f"{next(filter(is_loopback, addresses))}. List this machine by another address"
            )

    async def _use(self, berth: Berth) -> None:
        """Returns once the job has no more to do with the host."""
        name, supervisor, limit = berth.host.name, self._supervisor, self._options.leave_timeout

        def is_over() -> bool:
            is_wanted = name in self._offered or (
                name in self._listed and not berth.is_asked_to_leave
            )
            return bool(berth.failure) or not (is_wanted or self._is_in_record(name))

        await supervisor.wait(lambda: is_over() or berth.is_asked_to_leave)
        if not await supervisor.wait(is_over, limit or None):
            berth.failure = Verdict(1, f"it did not leave in {limit:g}s (-leave-timeout)")
        del self.ready[name]
        if self.link is not None and berth.failure:
            self.link.send(Withdraw(self.link.agent, name, berth.failure.message.split("\n")[0]))
        supervisor.notify()

    def _is_in_record(self, name: str) -> bool:
        if (link := self.link) is None:
            return False
        sites = link.record.sites
        return not link.is_settled or any((s.agent, s.name) == (link.agent, name) for s in sites)
