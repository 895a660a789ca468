"""The libraries that can be measured, and the commands that start their jobs."""

import importlib.util
import os
import sys
from abc import ABC, abstractmethod
from typing import NamedTuple

from kungfu.bench.errors import BenchUsageError, pip_command
from kungfu.bench.launching._layout import HostLayout

# Where launchers meet in our namespaces. These lie below the ports that the kernel hands out.
_KUNGFU_PORT = 20000
_GLOO_PORT = 21000


class JobCommands(NamedTuple):
    """Commands that run at the same time, and what they add to the environment."""

    commands: list[list[str]]
    variables: dict[str, str]


class Library(ABC):
    """Something to measure, with a job of its own."""

    worker: str  # the argument of `worker/__main__.py`
    name: str
    # The shortest program that joins a job, reduces one number, checks it and leaves.
    trivial_program: str

    @abstractmethod
    def launch(self, layout: HostLayout, arguments: list[str]) -> JobCommands:
        """How to run Python with these arguments as every rank."""

    def caveat(self, layout: HostLayout) -> str | None:
        """What a reader must know to judge its figures."""
        return None


class KungFu(Library):
    trivial_program = (
        "import numpy as np, kungfu as kf\n"
        "assert kf.all_reduce(np.ones(1, 'float32'))[0] == kf.size()"
    )

    def __init__(self, name: str = "kungfu", worker: str = "kungfu") -> None:
        self.name, self.worker = name, worker

    def launch(self, layout: HostLayout, arguments: list[str]) -> JobCommands:
        return kungfu_run_commands(layout, [], arguments)


class Gloo(Library):
    trivial_program = (
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo'); x = torch.ones(1); dist.all_reduce(x)\n"
        "assert x[0] == dist.get_world_size(); dist.destroy_process_group()"
    )

    def __init__(self, name: str = "Gloo", worker: str = "gloo") -> None:
        require_torch("--compare gloo")
        self.name, self.worker = name, worker

    def launch(self, layout: HostLayout, arguments: list[str]) -> JobCommands:
        # kungfu-run sets the variables that torchrun would.
        interface = layout.interface or os.environ.get("GLOO_SOCKET_IFNAME")
        if interface is None and layout.remote_facing_address is None:
            interface = "lo"
        flags = ["-x", f"GLOO_SOCKET_IFNAME={interface}"] if interface else []
        return kungfu_run_commands(layout, flags, arguments, _GLOO_PORT)


def require_torch(flag: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise BenchUsageError(f"{flag} needs PyTorch: {pip_command('torch')}")


def kungfu_run_commands(
    layout: HostLayout, flags: list[str], arguments: list[str], port: int = _KUNGFU_PORT
) -> JobCommands:
    """Runs Python with `arguments` under kungfu-run: one launcher, or one in each namespace."""
    launcher = [sys.executable, "-P", "-m", "kungfu.cli.run", "-q", "-np", str(layout.ranks)]
    launcher += [*flags, "-H", layout.host_list] if layout.host_list else flags
    program = [sys.executable, *arguments]
    in_namespaces = [
        [*enter, *launcher, "-self", host.name, "-port", str(port), *program]
        for host, enter in zip(layout.hosts, layout.enter_commands, strict=False)
    ]
    return JobCommands(in_namespaces or [launcher + program], {})
