"""A job from start to end: place the ranks, ready the hosts, meet, start, and judge."""

import contextlib
import os
import time
from collections.abc import AsyncIterator, Sequence
from urllib.parse import urlsplit

from kungfu.cli._errors import LaunchError
from kungfu.cli._team import ANSWER_TIMEOUT, Roster, Team
from kungfu.cli._team_follower import Follower
from kungfu.cli._team_leader import Leader
from kungfu.cli.flags._options import Options
from kungfu.cli.hosts._host_agent import Machine, Worker
from kungfu.cli.hosts._placement import Site, addresses_on_interfaces, leave_loopback, place
from kungfu.cli.hosts._startup import connect_all, describe_start, prepare, wait_until_ready
from kungfu.cli.hosts._supervisor import Supervisor
from kungfu.cli.job._auto_recover import History, Watchdog, arguments_after
from kungfu.cli.job._blame import Verdict
from kungfu.cli.job._environment import (
    chosen_by_user,
    describe_job,
    describe_worker,
    port_of,
    search_path,
)
from kungfu.cli.job._resources import cpus_for
from kungfu.cli.store._client import StoreClient, serve_store
from kungfu.cli.store._identity import choose_job_id, choose_secret, fresh_secret
from kungfu.cli.store._local_jobs import Access
from kungfu.cli.store._status_server import open_desk
from kungfu.cluster.environment import Job
from kungfu.cluster.rendezvous import MONITOR_VARIABLE, mark_exited
from kungfu.cluster.stores import StoreServer
from kungfu.transport import join_address
from kungfu.transport.addresses import is_local, loopback, try_resolve

DEFAULT_PORT = 38080
# The launcher that serves the store keeps it until its workers are gone.
_STORE_CLOSING = 15.0


async def launch(options: Options, supervisor: Supervisor) -> Verdict:
    if options.start_time is None:
        options.start_time = int(time.time())
    if options.is_elastic:
        from kungfu.cli.job._loop import run_elastic  # Here, to spare other jobs the import.

        return await run_elastic(options, supervisor)
    sites = await supervisor.off_the_loop(lambda: place(options))
    if not any(site.ours for site in sites):
        supervisor.console.warn(f"-np {options.size} leaves no worker for this host")
        return Verdict(0)
    describe_start(options, supervisor.console)
    job, arguments = _Launch(options, supervisor, sites), options.arguments
    while (verdict := await job.run()).restart_after is not None:
        await supervisor.wait_unless_aborted(lambda: True)
        job.history.record(verdict.restart_after)
        done = f"{job.history.epochs} epoch{'s' * (job.history.epochs != 1)}"
        supervisor.console.warn(f"{verdict.message}. Restarting the job, with {done} done")
        options.arguments = arguments_after(arguments, job.history.epochs)
        supervisor.start_afresh()
    return verdict


class _Launch:
    def __init__(self, options: Options, supervisor: Supervisor, sites: Sequence[Site]) -> None:
        self._options = options
        self._supervisor = supervisor
        self._sites = sites
        self._alone = all(site.ours for site in sites)
        self._job_id = choose_job_id(options.job_id, options.rendezvous, is_private=self._alone)
        self._secret = fresh_secret()
        if options.secret_file or not self._alone:
            self._secret = choose_secret(options.secret_file, is_private=False)
        self._loopback = loopback(options.family)
        self._machines: dict[Site, Machine] = {}
        self._server: StoreServer | None = None
        self._url = ""
        self.history = History()

    async def run(self) -> Verdict:
        await self._ready_hosts()
        async with contextlib.AsyncExitStack() as stack:
            await self._find_store()
            if self._server is not None:
                stack.push_async_callback(self._server.close)
            role = Leader if self._sites[0].ours else Follower
            team = role(self._sites, self._supervisor, self._connect_to_store)
            ready = [machine.ready for machine in self._machines.values()]
            try:
                own = Roster([answer["address"] for answer in ready], ready[0]["free_port"])
                roster = await team.meet(own, is_first_start=not self.history.restarts)
                self._supervisor.on_end = lambda worker: team.store.submit(
                    lambda store: mark_exited(store, worker.rank)
                )
                if self._supervisor.timeline is not None:
                    self._supervisor.timeline.begin(f"{self._job_id}/{roster.master_port}")
                self._start_workers(roster)
                await open_desk(
                    stack, self._supervisor, Access(self._url, self._job_id, self._secret)
                )
                verdict = await self._await_verdict(team, roster)
            except LaunchError as error:
                verdict = Verdict(error.status, str(error))
            self._supervisor.begin_stopping()
            served_elsewhere = self._server is None and self._url.startswith("tcp://")
            if verdict.restart_after is not None and served_elsewhere:
                await stack.enter_async_context(self._outlasting_the_store())
            await team.leave(verdict)
            # Workers that outlived the store would fill the screen with errors about it.
            await self._supervisor.stop()
            return verdict

    async def _await_verdict(self, team: Team, roster: Roster) -> Verdict:
        if not self._options.auto_recover or not isinstance(team, Leader):
            return await team.await_verdict()
        watchdog = Watchdog(self._options, team.store, self._name_run(roster), team.report_stall)
        try:
            verdict = await team.await_verdict()
        finally:
            watchdog.stop()
        return await watchdog.judge(verdict, self.history)

    def _name_run(self, roster: Roster) -> str:
        return f"{self.history.restarts}-{roster.master_port}" if self._options.auto_recover else ""

    @contextlib.asynccontextmanager
    async def _outlasting_the_store(self) -> AsyncIterator[None]:
        """Ends once the store has closed, so that a restart does not meet in the old one."""
        with contextlib.closing(self._connect_to_store()) as client:
            await client.attempt(lambda store: None, ANSWER_TIMEOUT)
            yield
            if client.connected.done():
                await client.attempt(
                    lambda store: store.wait({"never": None}, _STORE_CLOSING), _STORE_CLOSING
                )

    async def _ready_hosts(self) -> None:
        options = self._options
        ours = [site for site in self._sites if site.ours]
        machines = await connect_all(self._supervisor, [(s.host, s.remote) for s in ours])
        self._machines = dict(zip(ours, machines, strict=True))
        for site, machine in self._machines.items():
            if options.network_interfaces:
                site.addresses = addresses_on_interfaces(site, machine.facts["interfaces"], options)
            site.addresses = site.addresses or address_seen_by_sshd(machine)
        leave_loopback(self._sites, options)
        for site, machine in self._machines.items():
            chosen = chosen_by_user(options, machine.facts, site.remote)
            relayed = site.remote and not options.rendezvous
            prepare(
                machine,
                options,
                working_directory(options, site.remote),
                search_path({**machine.facts["environment"], **chosen}),
                addresses=site.addresses,
                ports=(options.port_range or [])[: len(site.ranks)],
                relay=self._loopback if relayed else None,
            )
        await wait_until_ready(self._supervisor)

    async def _find_store(self) -> None:
        """Sets the store's URL, and serves it if that falls to us."""
        options, first = self._options, self._sites[0]
        address, port = None, options.port or (0 if self._alone else DEFAULT_PORT)
        if options.rendezvous:
            self._url = options.rendezvous
            url = urlsplit(self._url)
            if url.scheme == "tcp":
                port = url.port or DEFAULT_PORT
                address = await self._supervisor.off_the_loop(
                    lambda: self._address_to_serve(url.hostname or "")
                )
        elif self._alone:
            address = self._loopback
        elif first.ours:
            address = self._machines[first].ready["address"]
        else:
            self._url = f"tcp://{join_address(first.host.name, port)}"
        if address is not None:
            self._server = await serve_store(address, port, self._job_id, self._secret)
            self._url = self._server.url
            for machine in self._machines.values():
                machine.connection.store_address = address, self._server.port

    def _address_to_serve(self, name: str) -> str | None:
        """A tcp:// store is served by the launcher of the host that it names."""
        addresses = try_resolve(name, self._options.family)
        for site in self._sites:
            if name == site.host.name or set(addresses) & set(site.addresses):
                if site.ours and not site.remote:
                    return str(self._machines[site].ready["address"])
                if not site.ours:
                    return None
        return next(filter(is_local, addresses), None) if self._sites[0].ours else None

    def _connect_to_store(self) -> StoreClient:
        return StoreClient(self._url, self._job_id, self._secret, self._supervisor)

    def _start_workers(self, roster: Roster) -> None:
        options = self._options
        port = self._server.port if self._server else options.port or DEFAULT_PORT
        shared = describe_job(options, self._sites, roster.addresses, roster.master_port, port)
        shared[MONITOR_VARIABLE] = self._name_run(roster)
        for site, machine in self._machines.items():
            chosen = chosen_by_user(options, machine.facts, site.remote)
            address, url = machine.ready["address"], self._url
            if machine.ready["relay_port"]:
                url = f"tcp://{join_address(self._loopback, machine.ready['relay_port'])}"
            # Pretend hosts share this machine's CPUs.
            sharing = [site] if site.remote else [s for s in self._machines if not s.remote]
            neighbours = [rank for other in sharing for rank in other.ranks]
            facts = {**machine.facts, "neighbours": len(neighbours)}
            for slot, rank in enumerate(site.ranks):
                job = Job(
                    rank=rank,
                    size=options.size,
                    host=address,
                    port=port_of(slot, options),
                    job_id=self._job_id,
                    secret=self._secret,
                    rendezvous=url,
                    local_rank=slot,
                    local_size=len(site.ranks),
                )
                own = describe_worker(options, job, slot, facts, chosen, port)
                label = f"{site.host.name}.{job.port or rank}"
                worker = Worker(rank, label, options.arguments, chosen | shared | own)
                if options.affinity:
                    worker.cpus = cpus_for(neighbours.index(rank), len(neighbours), facts["cpus"])
                self._supervisor.start(machine, worker)


def working_directory(options: Options, remote: bool) -> str | None:
    if not remote or os.path.isabs(options.directory or ""):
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


def address_seen_by_sshd(machine: Machine) -> list[str]:
    """For a name that only ssh's configuration knows."""
    fields = machine.facts["environment"].get("SSH_CONNECTION", "").split()
    if len(fields) == 4:
        return [fields[2]]
    name = machine.host.name
    raise LaunchError(f"cannot resolve the host name {name}. List it as ADDRESS:SLOTS:{name}")
