"""Hosts on one machine, with links of limited speed, and perhaps a delay.

    host 1 (eth0) --- (port1) switch (port2) --- (eth0) host 2 ...

Each host, and the switch, is a network namespace, and a token bucket limits both ends of a link.
With a delay, hosts send through the switch's own address, which routes by way of `_delay.py`.
The machine's own network is left alone. The namespaces have no names: each is held by a process
that ends when our pipe to it closes, so they vanish even if this command is killed.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from kungfu.bench.errors import BenchError, BenchUsageError
from kungfu.bench.launching._layout import HostLayout

_PACKAGES = {"ip": "iproute2", "tc": "iproute2", "unshare": "util-linux", "nsenter": "util-linux"}
_INTERFACE = "eth0"
# The bucket must outlast a late timer, and hold the 64 KiB that TCP hands over at once.
_BURST_SECONDS = 0.002
_SMALLEST_BURST = 128 << 10
_GATEWAY = "10.77.0.254"
# The delay handles packets one by one in Python, and keeps up only with jumbo frames.
_MTU, _DELAYED_MTU = 1500, 9000
# A refused connection takes one round trip. The first also has to find the neighbours.
_TIME_ROUND_TRIP = """import socket, sys, timeit
socket.setdefaulttimeout(5)
print(min(timeit.repeat(lambda: socket.socket().connect_ex((sys.argv[1], 1)), number=1, repeat=3)))
"""


@contextlib.contextmanager
def limited_hosts(
    count: int, bytes_per_second: float, round_trip: float | None = None, flags: Sequence[str] = ()
) -> Iterator[HostLayout]:
    if os.geteuid() != 0:
        raise BenchUsageError(
            "--limited-links makes network namespaces, which needs root. Use sudo"
        )
    burst = max(_SMALLEST_BURST, round(bytes_per_second * _BURST_SECONDS))
    bucket = f"root tbf rate {bytes_per_second * 8:.0f}bit burst {burst} latency 50ms"
    mtu = _DELAYED_MTU if round_trip else _MTU
    with contextlib.ExitStack() as stack:
        switch = _Namespace(stack)
        switch.run("ip link add name switch up type bridge")
        if round_trip:
            _add_delay(switch, round_trip / 2, stack)
        # If we are killed, launchers still need the switch to end their job, so they hold it too.
        hold_switch = ["sh", "-c", f'exec "$@" 9</proc/{switch.pid}/ns/net', "sh"]
        enter_commands = {}
        for number in range(1, count + 1):
            host, port, address = _Namespace(stack), f"port{number}", f"10.77.0.{number}"
            switch.run(f"ip link add name {port} type veth peer name {_INTERFACE} netns {host.pid}")
            switch.run(f"ip link set dev {port} mtu {mtu} master switch up")
            switch.run(f"tc qdisc add dev {port} {bucket}")
            host.run(f"ip address add {address}/24 dev {_INTERFACE}")
            host.run(f"ip link set dev {_INTERFACE} mtu {mtu} up")
            host.run("ip link set dev lo up")
            host.run(f"tc qdisc add dev {_INTERFACE} {bucket}")
            if round_trip:
                host.run(f"ip route add 10.77.0.0/25 via {_GATEWAY}")
                _tune_for_long_link(host, bytes_per_second * round_trip)
            enter_commands[address] = host.enter_command + hold_switch
        hosts = list(enter_commands)
        timing = [sys.executable, "-I", "-c", _TIME_ROUND_TRIP, hosts[0]]
        measured = float(host.output_of(timing)) if round_trip else None
        yield HostLayout(
            Counter(hosts), ["-H", ",".join(hosts), *flags], enter_commands, _INTERFACE, measured
        )


def _add_delay(switch: "_Namespace", seconds: float, stack: contextlib.ExitStack) -> None:
    program = [sys.executable, "-I", str(Path(__file__).with_name("_delay.py"))]
    command = [*switch.enter_command, *program, "delay", str(seconds)]
    stack.callback(_start(command, stack, "a tun device", "the device /dev/net/tun").kill)
    switch.set("ip_forward", "1")
    for device in ("all", "switch", "delay"):
        switch.set(f"conf/{device}/rp_filter", "0")
    switch.run(f"ip address add {_GATEWAY}/24 dev switch")
    switch.run(f"ip link set dev delay mtu {_DELAYED_MTU} txqueuelen 10000 up")
    switch.run("ip route add default dev delay table 1")
    switch.run("ip rule add iif switch table 1")


def _tune_for_long_link(host: "_Namespace", bytes_in_flight: float) -> None:
    """What docs/guide/clusters.md tells the operator of such a link to do."""
    most = min(max(round(4 * bytes_in_flight), 6 << 20), 1 << 30)
    host.set("tcp_rmem", f"4096 131072 {most}")
    host.set("tcp_wmem", f"4096 16384 {most}")
    host.set("tcp_slow_start_after_idle", "0")


def _start(
    command: list[str], stack: contextlib.ExitStack, makes: str, needs: str
) -> subprocess.Popen[bytes]:
    """Starts a process that says when it is ready, and ends after its input does."""
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
    )
    stack.enter_context(process)
    assert process.stdout is not None
    if (said := process.stdout.readline().decode(errors="replace").strip()) != "ready":
        raise BenchError(f"cannot make {makes}: {said}. A container needs {needs}")
    return process


class _Namespace:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        command = [_program("unshare"), "--net", "sh", "-c", "echo ready; read -r line"]
        needs = "the capabilities SYS_ADMIN and NET_ADMIN"
        holder = _start(command, stack, "a network namespace", needs)
        self.pid = holder.pid
        self.enter_command = [_program("nsenter"), f"--net=/proc/{holder.pid}/ns/net"]

    def run(self, command: str) -> None:
        program, *arguments = command.split()
        self.output_of([_program(program), *arguments])

    def set(self, sysctl: str, value: str) -> None:
        self.output_of(["sh", "-c", f"echo {value} > /proc/sys/net/ipv4/{sysctl}"])

    def output_of(self, command: list[str]) -> str:
        inside = [*self.enter_command, *command]
        result = subprocess.run(inside, capture_output=True, text=True, timeout=30)
        if result.returncode != 0:
            said = result.stderr.strip()
            raise BenchError(f"'{' '.join(command)}' failed in a new namespace: {said}")
        return result.stdout


def _program(name: str) -> str:
    folders = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
    if (path := shutil.which(name, path=folders)) is None:
        raise BenchUsageError(
            f"--limited-links needs the program {name}. Install {_PACKAGES[name]}"
        )
    return path
