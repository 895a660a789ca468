"""Hosts in network namespaces of the test's own, joined by a bridge in one more.

Each fault gives proof that it happened: the sockets that it killed, or a count of packets.
"""

import os
import re
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from kungfu.bench.launching import limited_hosts
from support import require, require_program, require_root


def _ip(*arguments):
    subprocess.run([require_program("ip"), *arguments], check=True, timeout=20)


@dataclass(frozen=True)
class Connection:
    """One host's end of a TCP connection. `pid` is None until it is accepted."""

    local: str
    remote: str
    pid: int | None = field(compare=False)
    sent: int = field(compare=False)
    received: int = field(compare=False)

    @property
    def incoming(self):
        """The nft match for its packets from the other end."""
        return "ip saddr {} tcp sport {} ip daddr {} tcp dport {}".format(
            *self.remote.split(":"), *self.local.split(":")
        )

    @property
    def outgoing(self):
        return Connection(self.remote, self.local, None, 0, 0).incoming


class Filter:
    """Rules for nft, by hook, each with a `counter`. They hold until `remove`, or a `with` ends."""

    def __init__(self, host, **rules):
        self._host, self._table, self._final = host, f"ip fault{secrets.token_hex(4)}", None
        chains = [
            f"chain {hook}s {{ type filter hook {hook} priority 0; {rule}; }}\n"
            for hook, rule in rules.items()
        ]
        host.run("nft", f"table {self._table} {{ {''.join(chains)} }}")

    @property
    def packets(self):
        """How many it has hit."""
        if self._final is not None:
            return self._final
        listing = self._host.run("nft", f"list table {self._table}")
        return sum(map(int, re.findall(r"counter packets (\d+)", listing)))

    def remove(self):
        if self._final is None:
            self._final = self.packets
            self._host.run("nft", f"delete table {self._table}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.remove()


@dataclass
class Host:
    address: str
    namespace: str
    switch: str
    port: str

    @property
    def prefix(self):
        """Goes before a command to run it on this host."""
        return [require_program("ip"), "netns", "exec", self.namespace]

    def go_dark(self):
        """Packets vanish, and no interface goes down to tell anyone."""
        _ip("-n", self.switch, "link", "set", self.port, "nomaster")

    def come_back(self):
        _ip("-n", self.switch, "link", "set", self.port, "master", "bridge0")

    def run(self, program, *arguments):
        command = [*self.prefix, require_program(program), *arguments]
        return subprocess.check_output(command, text=True, timeout=20)

    @property
    def retransmissions(self):
        """TCP segments that it has sent again, which shows that an outage lost some."""
        rows = [x.split() for x in self.run("cat", "/proc/net/snmp").split("\n") if x[:4] == "Tcp:"]
        return int(dict(zip(*rows, strict=True))["RetransSegs"])

    def connections(self):
        return self._ss()

    def reset(self, *connections):
        """Resets these, or else all. Returns those that were still there."""
        chosen = " or ".join(f"( src {x.local} and dst {x.remote} )" for x in connections)
        return self._ss("--kill", *chosen.split())

    def _ss(self, *arguments):
        def number(name, line):
            return int(found[1]) if (found := re.search(rf"\b{name}[=:](\d+)", line)) else None

        return [
            Connection(
                *line.split()[2:4],
                number("pid", line),
                number("bytes_sent", line) or 0,
                number("bytes_received", line) or 0,
            )
            for line in self.run("ss", "-4tnpiHO", "state", "established", *arguments).splitlines()
        ]

    def darken(self, connection):
        """Drops one connection's packets, both ways."""
        return Filter(
            self,
            input=f"{connection.incoming} counter drop",
            postrouting=f"{connection.outgoing} counter drop",
        )

    def drop_data(self, match=""):
        """Drops the arriving packets that have a payload. Connections still open and close."""
        return Filter(
            self, input=f"iifname eth0 meta l4proto tcp @ih,0,8 >= 0 {match} counter drop"
        )

    def damage(self, match="", *, offset=0, packets=1):
        """Inverts two bytes at `offset` of the TCP payload, in the next packets that arrive.

        `match` is an nft match, such as `Connection.incoming`. `packets=None` sets no limit.
        The damage is delivered, since a veth leaves checksums to hardware that is not there.
        """
        pair = f"@ih,{8 * offset},16"
        limit = f"limit rate 1/day burst {packets} packets" if packets else ""
        # Reading them first keeps shorter packets from using up the limit.
        chosen = f"iifname eth0 meta l4proto tcp {match} {pair} >= 0 {limit}"
        return Filter(self, input=f"{chosen} {pair} set {pair} ^ 0xffff counter")


class _DistantHost(Host):
    prefix = ()


@contextmanager
def distant_hosts(count, round_trip):
    """They cannot `go_dark`."""
    require_root()
    require(os.path.exists("/dev/net/tun"), "tun devices")
    with limited_hosts(count, 125e6, round_trip) as layout:
        hosts = [_DistantHost(address, None, None, None) for address in layout.hosts]
        for host in hosts:
            host.prefix = layout.enter_commands[host.address]
        yield hosts


@contextmanager
def bridged_hosts(count):
    require_root()
    with ExitStack() as stack:

        def new_namespace():
            name = f"kungfu-test-{secrets.token_hex(4)}"
            made = subprocess.run([require_program("ip"), "netns", "add", name], timeout=20)
            require(made.returncode == 0, "network namespaces")
            stack.callback(_ip, "netns", "delete", name)
            return name

        switch = new_namespace()
        _ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        hosts = [Host(f"10.0.0.{i + 1}", new_namespace(), switch, f"port{i}") for i in range(count)]
        for host in hosts:
            far_end = ["peer", "name", "eth0", "netns", host.namespace]
            _ip("-n", switch, "link", "add", host.port, "type", "veth", *far_end)
            _ip("-n", switch, "link", "set", host.port, "master", "bridge0", "up")
            _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
            for interface in ("eth0", "lo"):
                _ip("-n", host.namespace, "link", "set", interface, "up")
        yield hosts
