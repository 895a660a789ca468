"""Where the ranks run."""

import ipaddress
import os
import socket
from dataclasses import dataclass
from functools import cached_property

from kungfu.bench._errors import UsageError
from kungfu.cluster.hosts import Host


@dataclass(frozen=True)
class Layout:
    # Each host's `slots` is the number of ranks that it runs.
    hosts: tuple[Host, ...]
    # The user's -H, which may hold more than `hosts` does, such as logins.
    host_list: str | None = None
    # If every host is a network namespace: the command that enters each, and its interface.
    entrances: tuple[tuple[str, ...], ...] = ()
    interface: str | None = None

    @classmethod
    def fill(cls, ranks: int, hosts: list[Host], host_list: str | None = None) -> "Layout":
        """Fills the hosts in order, as kungfu-run does."""
        used, left = [], ranks
        for host in hosts:
            if left:
                used.append(Host(host.name, min(left, host.slots)))
                left -= used[-1].slots
        if left:
            raise UsageError(
                f"-np {ranks} is more than the {ranks - left} slots of -H. "
                f"Lower -np, or add slots, as in {hosts[0].name}:{hosts[0].slots + left}"
            )
        return cls(tuple(used), host_list)

    @property
    def ranks(self) -> int:
        return sum(host.slots for host in self.hosts)

    @property
    def host_of_each_rank(self) -> list[str]:
        return [host.name for host in self.hosts for _ in range(host.slots)]

    @cached_property
    def outward_address(self) -> str | None:
        """Where ranks on other machines reach this one. None if all run here."""
        if self.entrances:
            return None
        return next(filter(None, (_route_to_other_machine(h.name) for h in self.hosts)), None)

    @property
    def is_oversubscribed(self) -> bool:
        return self.outward_address is None and self.ranks > len(os.sched_getaffinity(0))

    def describe(self) -> str:
        ranks = f"{self.ranks} rank{'s' * (self.ranks > 1)}"
        return f"{ranks} on {len(self.hosts)} host{'s' * (len(self.hosts) > 1)}"


def _route_to_other_machine(name: str) -> str | None:
    try:
        family, kind, _, _, address = socket.getaddrinfo(name, 9, type=socket.SOCK_DGRAM)[0]
        if ipaddress.ip_address(address[0]).is_loopback:
            return None
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # asks for the route, and sends nothing
            ours = str(probe.getsockname()[0])
    except OSError as error:
        raise UsageError(f"cannot reach the host {name}: {error}. Check -H") from None
    return None if ours == address[0] else ours
