"""Makes the job's hosts follow what -host-discovery-script prints."""

import asyncio
import contextlib
import functools

from kungfu.cli._errors import LaunchError
from kungfu.cli.hosts import Supervisor, discover_hosts
from kungfu.cli.job._host_set import HostSet
from kungfu.cli.job._spec import JobSpec, locate
from kungfu.cluster.hosts import Host
from kungfu.cluster.membership import count

_SCRIPT_TIMEOUT = 60.0


async def start_discovery(
    stack: contextlib.AsyncExitStack,
    script: str,
    spec: JobSpec,
    supervisor: Supervisor,
    hosts: HostSet,
) -> None:
    """Follows the script until `stack` closes. Returns once there are enough slots to start."""
    task = supervisor.spawn(_follow(script, spec, supervisor, hosts))
    stack.push_async_callback(asyncio.wait, [task])
    stack.callback(task.cancel)

    def missing() -> list[str]:
        needed = 1 if spec.is_open else supervisor.options.size
        short = needed - sum(offer.slots for offer in hosts.offers())
        return [count(short, "more slot")] if short > 0 else []

    await supervisor.wait_for_hosts(missing, "Check what the host discovery script prints.")
    # The first workers start together, but one dead host must not hold up the others for long.
    await supervisor.wait_unless_aborted(lambda: not hosts.untried, 5.0)


async def _follow(script: str, spec: JobSpec, supervisor: Supervisor, hosts: HostSet) -> None:
    options, console = supervisor.options, supervisor.console
    known: list[Host] | None = None
    complaint = ""
    while True:
        try:
            listed = await discover_hosts(script, options.slots_per_host or 1, _SCRIPT_TIMEOUT)
            if known is None or set(listed) != set(known):
                look_up = functools.partial(locate, listed, options, spec)
                hosts.set_listed(await supervisor.run_in_thread(look_up))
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
