"""What an agent finds out about its host before any worker starts."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import ipaddress
import os
import re
import shutil
import socket
from typing import Any

from kungfu.native.cgroups import cpu_quota

_SIOCGIFADDR = 0x8915

# Variables that change what a training script loads or does, and that a login under ssh lacks.
WELL_KNOWN_VARIABLES = re.compile(
    r"LD_(LIBRARY_PATH|PRELOAD)|CUDA_(HOME|PATH)|PYTHON(HOME|HASHSEED|USERBASE)|XDG_CACHE_HOME"
    r"|HF_(HOME|TOKEN|ENDPOINT|\w+_(CACHE|OFFLINE))|XLA_FLAGS|TF_(CPP|FORCE|USE|ENABLE|XLA)_\w+"
    r"|(NCCL|GLOO|TORCH|PYTORCH|CUBLAS|TRANSFORMERS|KERAS|JAX|WANDB|MLFLOW|MKL|OPENBLAS)_\w+"
)


def original_environment() -> dict[str, str]:
    """The environment as it was given, before Python added `LC_CTYPE` to it."""
    with open("/proc/self/environ", "rb") as file:
        entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    return {name: value for name, equals, value in entries if name and equals}


def interface_addresses() -> dict[str, list[str]]:
    """Each interface's first IPv4 address, then its IPv6 addresses that are not link-local."""
    interfaces: dict[str, list[str]] = {name: [] for _, name in socket.if_nameindex()}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for name, addresses in interfaces.items():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                addresses.append(socket.inet_ntoa(answer[20:24]))
    with contextlib.suppress(OSError), open("/proc/net/if_inet6") as table:
        for row in map(str.split, table):
            address = ipaddress.IPv6Address(int(row[0], 16))
            if not address.is_link_local:
                interfaces.setdefault(row[-1], []).append(str(address))
    return interfaces


def describe_host(environment: dict[str, str]) -> dict[str, Any]:
    names = ("PATH", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "SSH_CONNECTION")
    return {
        "interfaces": interface_addresses(),
        "environment": {
            name: value
            for name, value in environment.items()
            if name in names or WELL_KNOWN_VARIABLES.fullmatch(name)
        },
        "cpus": sorted(os.sched_getaffinity(0), key=_place_of_cpu),
        "cpu_quota": quota.cpus if (quota := cpu_quota()) else None,
    }


def _place_of_cpu(cpu: int) -> tuple[int, int, int]:
    """Orders CPUs so that a run of them shares cores and sockets with few other runs."""
    folder = f"/sys/devices/system/cpu/cpu{cpu}/topology"
    try:
        return int(_read(f"{folder}/physical_package_id")), int(_read(f"{folder}/core_id")), cpu
    except (OSError, ValueError):
        return 0, 0, cpu


def _read(path: str) -> str:
    with open(path) as file:
        return file.read()


class NotReadyError(Exception):
    """This host cannot run its workers."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def enter_directory(directory: str) -> None:
    try:
        os.chdir(directory)
    except OSError as error:
        raise NotReadyError(
            f"cannot enter the working directory {directory}: {error.strerror}. "
            "Make it on every host, or choose another with -wdir"
        ) from error


def check_program(program: str, path: str) -> None:
    if shutil.which(program, path=path):
        return
    hint = f". To run a Python script, write: python {program}" if program.endswith(".py") else ""
    if os.path.exists(program):
        if "/" in program:
            raise NotReadyError(f"{program} is not an executable file{hint}", 126)
        hint = hint or f". For the file in this directory, write ./{program}"
    raise NotReadyError(f"cannot find the program {program!r}{hint}", 127)


def reserve(address: str, port: int) -> socket.socket:
    """Binds without listening: no other program is handed the port, yet a worker can take it."""
    family, kind, _, _, target = socket.getaddrinfo(
        address.encode(), port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
    )[0]
    holder = socket.socket(family, kind)
    try:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(target)
    except OSError:
        holder.close()
        raise
    return holder


def choose_address(candidates: list[str], ports: list[int]) -> tuple[str, socket.socket]:
    """Returns the first candidate that this host has, and a reserved free port on it."""
    for address in candidates:
        try:
            holder = reserve(address, 0)
        except OSError:
            continue
        for port in ports:
            try:
                reserve(address, port).close()
            except OSError as error:
                reason = "already in use" if error.errno == errno.EADDRINUSE else "not allowed"
                raise NotReadyError(
                    f"port {port} on {address} is {reason}. "
                    "Choose another -port-range, or leave it out to take free ports"
                ) from error
        return address, holder
    raise NotReadyError(
        f"no network interface there has the address {' or '.join(candidates)}. If ssh reaches "
        "the host through NAT, list it as INTERNAL_ADDRESS:SLOTS:PUBLIC_ADDRESS"
    )
