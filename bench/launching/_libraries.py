"""The libraries that can be measured, and the commands that start their jobs."""

import copy
import os
import secrets
import sys
from dataclasses import dataclass, field
from pathlib import Path

from kungfu.bench.errors import require_package
from kungfu.bench.launching._layout import HostLayout
from kungfu.bench.launching._processes import JobProcesses
from kungfu.cli.agent import interface_addresses


@dataclass
class Library:
    """Something to measure, with a job of its own. By default kungfu-run starts it."""

    name: str
    worker: str  # the arguments of `worker/__main__.py`
    # Where its launchers meet in our namespaces, below the ports that the kernel hands out.
    port: int = 20000
    flags: tuple[str, ...] = ()  # for kungfu-run
    variables: dict[str, str] = field(default_factory=dict)  # for the ranks

    @property
    def program(self) -> list[str]:
        """The arguments with which Python runs a rank."""
        return ["-P", str(Path(__file__).parents[1] / "worker/__main__.py"), *self.worker.split()]

    def launch(self, layout: HostLayout, arguments: list[str], *flags: str) -> JobProcesses:
        """What this command starts, so that the job's ranks run `python arguments`."""
        program, team = [sys.executable, *arguments], layout.team
        if team and team.job:
            return JobProcesses(self.name, [program], team.rank_variables() | self.variables)
        launcher = [sys.executable, "-P", "-m", "kungfu.cli.run", "-q", "-np", str(layout.ranks)]
        exports = [f"-x={name}={value}" for name, value in self.variables.items()]
        launcher += [*layout.flags, *self.flags, *flags, *exports]
        if team:
            launcher += ["-self", team.own_host, "-port", str(team.choose_ports()[1])]
        if not layout.enter_commands:
            return JobProcesses(self.name, [launcher + program])
        commands = [
            [*enter, *launcher, "-self", host, "-port", str(self.port), *program]
            for host, enter in layout.enter_commands.items()
        ]
        secret = os.environ.get("KUNGFU_JOB_SECRET") or secrets.token_hex(16)
        return JobProcesses(self.name, commands, {"KUNGFU_JOB_SECRET": secret})

    def on_gpus(self) -> "Library":
        """The same with CUDA tensors. Its ranks see all GPUs, so that they can share too few."""
        library = copy.copy(self)
        library.worker, library.flags = f"{self.worker} cuda", (*self.flags, "-allow-nvlink")
        return library

    def caveat(self, layout: HostLayout) -> str | None:
        """What a reader must know to judge its figures."""
        return None


KUNGFU = Library("kungfu", "kungfu")
TORCH_NCCL = Library("torch NCCL", "nccl")
_NO_CERTIFICATES = {f"KUNGFU_TLS_{part}": "" for part in ("CERT", "KEY", "CA")}
# By the words of --links. A plain job must not inherit encryption from the user's variables.
KUNGFU_BY_LINKS = {
    "plain": Library("kungfu", "kungfu", variables={"KUNGFU_ENCRYPT": "0", **_NO_CERTIFICATES}),
    "encrypted": Library("kungfu encrypted", "kungfu", 23000, variables={"KUNGFU_ENCRYPT": "1"}),
}
_AWAITED_NAMES = {
    "router": "kungfu Router",
    "call": "kungfu call",
    "async_call": "kungfu call (async handler)",
    "uvloop": "uvloop streams",
    "zmq": "pyzmq",
    "grpc": "grpc.aio",
}


class Awaited(Library):
    """Awaited messages or calls between two ranks, by a word of --api or --compare."""

    def __init__(self, word: str, layout: HostLayout) -> None:
        if package := {"zmq": "pyzmq", "grpc": "grpcio"}.get(word):
            require_package(f"--compare {word}", package, word)
        worker = " ".join(["awaited", word, *layout.hosts.elements()])
        super().__init__(_AWAITED_NAMES[word], worker)

    def caveat(self, layout: HostLayout) -> str | None:
        if self.name.startswith("kungfu") or len(layout.hosts) > 1:
            return None
        return "TCP even within a host, where kungfu has shared memory"


class Gloo(Library):
    def __init__(self, name: str = "Gloo", worker: str = "gloo") -> None:
        require_package("--compare gloo", "torch")
        super().__init__(name, worker, port=21000)

    def launch(self, layout: HostLayout, arguments: list[str], *flags: str) -> JobProcesses:
        # kungfu-run sets the variables that torchrun would.
        interface = layout.interface or os.environ.get("GLOO_SOCKET_IFNAME")
        if interface is None and layout.remote_facing_address is None:
            interface = "lo"
        if interface is None and (team := layout.team):
            # Gloo would go by the host's name, which may well mean loopback to the host itself.
            names = (name for name, own in interface_addresses().items() if team.address in own)
            interface = next(names, None)
        self.variables = {"GLOO_SOCKET_IFNAME": interface} if interface else {}
        return super().launch(layout, arguments, *flags)
