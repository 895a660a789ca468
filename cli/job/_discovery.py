"""Keeps the fleet's hosts those that -host-discovery-script prints."""

import asyncio
import functools

from kungfu.cli._errors import LaunchError
from kungfu.cli.hosts._discovery import DiscoveryError, discover_hosts
from kungfu.cli.hosts._supervisor import Supervisor
from kungfu.cli.job._blame import Verdict
from kungfu.cli.job._host_set import Fleet
from kungfu.cli.job._spec import Plan, survey
from kungfu.cluster.hosts import Host

_SCRIPT_TIMEOUT = 60.0


async def follow_discovery(script: str, plan: Plan, supervisor: Supervisor, fleet: Fleet) -> None:
    options, console = supervisor.options, supervisor.console
    known: list[Host] | None = None
    complaint = ""
    while True:
        try:
            hosts = await discover_hosts(script, options.slots_per_host or 1, _SCRIPT_TIMEOUT)
            if known is None or set(hosts) != set(known):
                look_up = functools.partial(survey, hosts, options, plan)
                fleet.list_hosts(await supervisor.off_the_loop(look_up))
                if hosts:
                    names = [f"{host.name}:{host.slots}" for host in hosts]
                    console.info(f"discovered {', '.join(names)}")
                else:
                    console.warn("the host discovery script lists no host. Waiting for one")
            known, complaint = hosts, ""
        except (DiscoveryError, LaunchError) as error:
            if known is None or supervisor.aborted:
                return supervisor.abort(Verdict(1, str(error)))
            if str(error) != complaint:
                console.warn(f"{error}\nThe job keeps its hosts")
            complaint = str(error)
        await asyncio.sleep(options.discovery_interval)
