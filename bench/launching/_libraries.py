"""The libraries that can be measured, and the commands that start their jobs."""

import copy
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from kungfu.bench.errors import require_package
from kungfu.bench.launching._layout import HostLayout
from kungfu.bench.launching._processes import JobProcesses


@dataclass
class Library:
    """Something to measure, with a job of its own. By default kungfu-run starts it."""

    name: str
    worker: str  # the arguments of `worker/__main__.py`
    # Where its launchers meet in our namespaces, below the ports that the kernel hands out.
    port: int = 20000
    flags: tuple[str, ...] = ()  # for kungfu-run

    @property
    def program(self) -> list[str]:
        """The arguments with which Python runs a rank."""
        return ["-P", str(Path(__file__).parents[1] / "worker/__main__.py"), *self.worker.split()]

    def launch(self, layout: HostLayout, arguments: list[str], *flags: str) -> JobProcesses:
        """The launchers, one in all or one per namespace, whose ranks run `python arguments`."""
        launcher = [sys.executable, "-P", "-m", "kungfu.cli.run", "-q", "-np", str(layout.ranks)]
        launcher += [*self.flags, *flags, *(["-H", layout.host_list] if layout.host_list else [])]
        program = [sys.executable, *arguments]
        in_namespaces = [
            [*enter, *launcher, "-self", host, "-port", str(self.port), *program]
            for host, enter in layout.enter_commands.items()
        ]
        return JobProcesses(self.name, in_namespaces or [launcher + program])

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
_NO_CERTIFICATES = tuple(f"-x=KUNGFU_TLS_{part}=" for part in ("CERT", "KEY", "CA"))
# By the words of --links. A plain job must not inherit encryption from the user's variables.
KUNGFU_BY_LINKS = {
    "plain": Library("kungfu", "kungfu", flags=("-encrypt=false", *_NO_CERTIFICATES)),
    "encrypted": Library("kungfu encrypted", "kungfu", port=23000, flags=("-encrypt",)),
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
        if interface:
            flags += "-x", f"GLOO_SOCKET_IFNAME={interface}"
        return super().launch(layout, arguments, *flags)
