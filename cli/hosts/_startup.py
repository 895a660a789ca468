"""The steps before any worker starts, so that a host that cannot run its part stops them all."""

import os
import re
import shlex
from collections.abc import Sequence

from kungfu.cli.agent._host import interface_addresses
from kungfu.cli.flags._options import Options
from kungfu.cli.hosts._connection import as_bytes
from kungfu.cli.hosts._host_agent import Machine
from kungfu.cli.hosts._supervisor import Supervisor
from kungfu.cli.output._console import Console
from kungfu.cluster.hosts import Host

# By default, sshd drops logins beyond ten unfinished ones. That limit counts when all hosts are
# behind one gateway.
LOGINS_AT_ONCE = 10
_ADVICE = "Check that it is up, and that ssh logs in to it without a prompt."


def describe_start(options: Options, console: Console) -> None:
    if options.quiet:
        return
    lines = [f"command: {hide_secrets(shlex.join(_without_exported_values(options)))}"]
    for name, value in sorted(os.environ.items()):
        if name.startswith(("KUNGFU_", "CUDA_", "NCCL_", "OMP_")):
            secret = re.search("SECRET|PASSWORD|TOKEN", name)
            lines.append(f"environment: {name}={'***' if secret else hide_secrets(value)}")
    interfaces = [f"{name} {' '.join(a)}" for name, a in interface_addresses().items() if a]
    console.info("\n".join([*lines, f"interfaces: {', '.join(interfaces)}"]))


def hide_secrets(text: str) -> str:
    """Removes the password of any URL."""
    text = re.sub(r"(?<=://)\S*@", "***@", text)
    return re.sub(r"(?<=[?&]password=)[^&\s']*", "***", text)


def _without_exported_values(options: Options) -> list[str]:
    """-x is how tokens get to workers."""
    words = list(options.argv)
    for name, value in options.exports:
        setting = f"{name}={value}"
        words = [w.removesuffix(value) + "..." if w.endswith(setting) else w for w in words]
    return words


async def connect_all(supervisor: Supervisor, hosts: Sequence[tuple[Host, bool]]) -> list[Machine]:
    """Starts an agent on each host, over the remote shell where it is paired with True."""
    machines: list[Machine] = []

    def silent() -> list[str]:
        return [machine.host.name for machine in machines if not machine.facts]

    for host, remote in hosts:
        await supervisor.wait_for_hosts(
            lambda: names if len(names := silent()) >= LOGINS_AT_ONCE else [], _ADVICE
        )
        machines.append(await supervisor.connect(host, remote))
    await supervisor.wait_for_hosts(silent, _ADVICE)
    return machines


def prepare(
    machine: Machine,
    options: Options,
    directory: str | None,
    path: str,
    *,
    addresses: Sequence[str] = (),
    ports: Sequence[int] = (),
    relay: str | None = None,
) -> None:
    machine.send(
        "prepare",
        directory=None if directory is None else as_bytes(directory),
        program=as_bytes(options.arguments[0]),
        path=as_bytes(path),
        addresses=list(addresses),
        ports=list(ports),
        relay=relay,
    )


async def wait_until_ready(supervisor: Supervisor) -> None:
    await supervisor.wait_for_hosts(
        lambda: [machine.host.name for machine in supervisor.machines if not machine.ready],
        "Check that the working directory and the folders of PATH can be read there.",
    )
