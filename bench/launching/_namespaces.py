"""Hosts on one machine, with links of limited speed.

    host 1 (eth0) --- (port1) switch (port2) --- (eth0) host 2 ...

Each host, and the switch, is a network namespace, and a token bucket limits both ends of a link.
The machine's own network is left alone. The namespaces have no names: each is held by a process
that ends when our pipe to it closes, so they vanish even if this command is killed.
"""

import contextlib
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator

from kungfu.bench.errors import BenchError, BenchUsageError
from kungfu.bench.launching._layout import HostLayout

_PACKAGES = {"ip": "iproute2", "tc": "iproute2", "unshare": "util-linux", "nsenter": "util-linux"}
_INTERFACE = "eth0"
# The bucket must outlast a late timer, and hold the 64 KiB that TCP hands over at once.
_BURST_SECONDS = 0.002
_SMALLEST_BURST = 128 << 10


@contextlib.contextmanager
def limited_hosts(count: int, bytes_per_second: float) -> Iterator[HostLayout]:
    if os.geteuid() != 0:
        raise BenchUsageError(
            "--limited-links makes network namespaces, which needs root. Use sudo"
        )
    burst = max(_SMALLEST_BURST, round(bytes_per_second * _BURST_SECONDS))
    bucket = f"root tbf rate {bytes_per_second * 8:.0f}bit burst {burst} latency 50ms"
    with contextlib.ExitStack() as stack:
        switch = _Namespace(stack)
        switch.run("ip link add name switch up type bridge")
        # If we are killed, launchers still need the switch to end their job, so they hold it too.
        hold_switch = ["sh", "-c", f'exec "$@" 9</proc/{switch.pid}/ns/net', "sh"]
        enter_commands = {}
        for number in range(1, count + 1):
            host, port, address = _Namespace(stack), f"port{number}", f"10.77.0.{number}"
            switch.run(f"ip link add name {port} type veth peer name {_INTERFACE} netns {host.pid}")
            switch.run(f"ip link set dev {port} master switch up")
            switch.run(f"tc qdisc add dev {port} {bucket}")
            host.run(f"ip address add {address}/24 dev {_INTERFACE}")
            host.run(f"ip link set dev {_INTERFACE} up")
            host.run("ip link set dev lo up")
            host.run(f"tc qdisc add dev {_INTERFACE} {bucket}")
            enter_commands[address] = host.enter_command + hold_switch
        hosts = list(enter_commands)
        yield HostLayout(Counter(hosts), ",".join(hosts), enter_commands, _INTERFACE)


class _Namespace:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        command = [_program("unshare"), "--net", "sh", "-c", "echo ready; read -r line"]
        pipe = subprocess.PIPE
        holder = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
        )
        stack.enter_context(holder)
        assert holder.stdout is not None
        if (said := holder.stdout.readline().decode(errors="replace").strip()) != "ready":
            raise BenchError(
                f"cannot make a network namespace: {said}. "
                "A container needs the capabilities SYS_ADMIN and NET_ADMIN"
            )
        self.pid = holder.pid
        self.enter_command = [_program("nsenter"), f"--net=/proc/{holder.pid}/ns/net"]

    def run(self, command: str) -> None:
        program, *arguments = command.split()
        inside = [*self.enter_command, _program(program), *arguments]
        result = subprocess.run(inside, capture_output=True, text=True, timeout=30)
        if result.returncode != 0:
            raise BenchError(f"'{command}' failed in a new namespace: {result.stderr.strip()}")


def _program(name: str) -> str:
    folders = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
    if (path := shutil.which(name, path=folders)) is None:
        raise BenchUsageError(
            f"--limited-links needs the program {name}. Install {_PACKAGES[name]}"
        )
    return path
