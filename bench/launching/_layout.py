"""The hosts of a run, and how many ranks each has."""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from kungfu.bench.errors import BenchUsageError
from kungfu.bench.options import Options
from kungfu.cluster.hosts import Host, parse_hosts
from kungfu.transport.addresses import is_local, is_loopback, resolve, source_address


@dataclass(frozen=True)
class HostLayout:
    hosts: Counter[str]  # each one's number of ranks
    # The user's -H, which may hold more than `hosts` does, such as logins.
    host_list: str | None = None
    # If every host is a network namespace: the command that enters each, and its interface.
    enter_commands: dict[str, list[str]] = field(default_factory=dict)
    interface: str | None = None
    round_trip: float | None = None  # as measured, if their links have a delay

    @classmethod
    def of(cls, options: Options) -> "HostLayout":
        """Fills the hosts in order, as kungfu-run does."""
        ranks = options.np
        if options.hosts:
            hosts = parse_hosts(options.hosts)
        elif options.predict:
            hosts = [Host(f"host{number}", options.ranks_per_host or 1) for number in range(ranks)]
        else:
            hosts = [Host("127.0.0.1", ranks)]
        slots = (host.name for host in hosts for _ in range(host.slots))
        used = Counter(itertools.islice(slots, ranks))
        if left := ranks - used.total():
            raise BenchUsageError(
                f"-np {ranks} is more than the {ranks - left} slots of -H. "
                f"Lower -np, or add slots, as in {hosts[0].name}:{hosts[0].slots + left}"
            )
        if "encrypted" in options.links and len(used) < 2 and not options.limited_links:
            raise BenchUsageError(
                "--links encrypted needs ranks on two hosts, since nothing within one is "
                "encrypted. Use -H 127.0.0.1,127.0.0.2"
            )
        return cls(used, options.hosts)

    @property
    def ranks(self) -> int:
        return self.hosts.total()

    @cached_property
    def remote_facing_address(self) -> str | None:
        """Where ranks on other machines reach this one. None if all run here."""
        if self.enter_commands:
            return None
        return next(filter(None, map(_route_to_other_machine, self.hosts)), None)

    def describe(self) -> str:
        ranks = f"{self.ranks} rank{'s' * (self.ranks > 1)}"
        return f"{ranks} on {len(self.hosts)} host{'s' * (len(self.hosts) > 1)}"


def _route_to_other_machine(name: str) -> str | None:
    try:
        address = resolve(name)[0]
    except OSError as error:
        raise BenchUsageError(f"cannot reach the host {name}: {error}. Check -H") from None
    if is_loopback(address) or is_local(address):
        return None
    if (ours := source_address(address)) is None:
        raise BenchUsageError(f"cannot reach the host {name}: there is no route to it. Check -H")
    return ours
