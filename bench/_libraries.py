"""The libraries that can be measured, and the commands that start their jobs."""

import importlib.util
import os
import sys
from abc import ABC, abstractmethod
from typing import NamedTuple

from kungfu.bench._errors import UsageError, pip_command
from kungfu.bench._layout import Layout

# Where launchers meet in our namespaces. These lie below the ports that the kernel hands out.
_KUNGFU_PORT = 20000
_GLOO_PORT = 21000


class Launch(NamedTuple):
    """Commands that run at the same time, and what they add to the environment."""

    commands: list[list[str]]
    variables: dict[str, str]


class Library(ABC):
    adapter: str  # the worker's name for it
    name: str
    # The shortest program that joins a job, reduces one number, checks it and leaves.
    trivial_program: str

    @abstractmethod
    def launch(self, layout: Layout, arguments: list[str]) -> Launch:
        """How to run Python with these arguments as every rank."""

    def caveat(self, layout: Layout) -> str | None:
        """What a reader must know to judge its figures."""
        return None


class KungFu(Library):
    adapter = name = "kungfu"
    trivial_program = (
        "import numpy as np, kungfu as kf\n"
        "assert kf.all_reduce(np.ones(1, 'float32'))[0] == kf.size()"
    )

    def launch(self, layout: Layout, arguments: list[str]) -> Launch:
        return Launch(_kungfu_run(layout, [], arguments, _KUNGFU_PORT), {})


class Gloo(Library):
    adapter, name = "gloo", "Gloo"
    trivial_program = (
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo'); x = torch.ones(1); dist.all_reduce(x)\n"
        "assert x[0] == dist.get_world_size(); dist.destroy_process_group()"
    )

    def __init__(self) -> None:
        require_torch("--compare gloo")

    def launch(self, layout: Layout, arguments: list[str]) -> Launch:
        # kungfu-run sets the variables that torchrun would.
        interface = layout.interface or os.environ.get("GLOO_SOCKET_IFNAME")
        if interface is None and layout.outward_address is None:
            interface = "lo"
        flags = ["-x", f"GLOO_SOCKET_IFNAME={interface}"] if interface else []
        return Launch(_kungfu_run(layout, flags, arguments, _GLOO_PORT), {})


def require_torch(flag: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise UsageError(f"{flag} needs PyTorch: {pip_command('torch')}")


def _kungfu_run(
    layout: Layout, flags: list[str], arguments: list[str], port: int
) -> list[list[str]]:
    launcher = [
        sys.executable,
        "-P",
        "-m",
        "kungfu.cli.run",
        "-q",
        "-np",
        str(layout.ranks),
        *flags,
    ]
    if layout.host_list:
        launcher += ["-H", layout.host_list]
    program = [sys.executable, *arguments]
    if not layout.entrances:
        return [launcher + program]
    return [
        [*entrance, *launcher, "-self", host.name, "-port", str(port), *program]
        for host, entrance in zip(layout.hosts, layout.entrances, strict=True)
    ]
