"""The hosts of a run, and how many ranks each has."""

import itertools
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from kungfu.bench.errors import BenchUsageError
from kungfu.bench.launching._team import Team
from kungfu.bench.options import Options
from kungfu.cli.hosts import leave_loopback, place
from kungfu.cluster.hosts import Host
from kungfu.native.system_calls import memfd_create
from kungfu.transport import join_address
from kungfu.transport.addresses import is_local, is_loopback, resolve, source_address


@dataclass(frozen=True)
class HostLayout:
    hosts: Counter[str]  # each one's number of ranks
    flags: Sequence[str] = ()  # with which kungfu-run reaches them
    # If every host is a network namespace: the command that enters each, and its interface.
    enter_commands: dict[str, list[str]] = field(default_factory=dict)
    interface: str | None = None
    round_trip: float | None = None  # as measured, if their links have a delay
    team: Team | None = None

    @classmethod
    def of(cls, options: Options) -> "HostLayout":
        """Meets the other copies of this command, if there are any."""
        if options.job:
            team, tasks = Team.of_tasks(options.job)
            return cls(tasks, team=team)
        if options.predict:
            return cls(_imagined_hosts(options))
        placed, launch = place(options.launch), options.launch
        hosts = Counter({each.host.name: len(each.ranks) for each in placed})
        flags = [*options.passed_on, "-hostfile", _hostfile([each.host for each in placed])]
        if all(each.is_ours for each in placed):
            return cls(hosts, flags)
        if not any(each.is_ours for each in placed):
            raise SystemExit(0)  # As kungfu-run does on a host that gets no rank.
        leave_loopback(placed, launch)
        return cls(hosts, flags, team=Team.of_hosts(placed, launch))

    @property
    def is_leader(self) -> bool:
        return self.team is None or self.team.is_leader

    @property
    def ranks(self) -> int:
        return self.hosts.total()

    @cached_property
    def remote_facing_address(self) -> str | None:
        """Where ranks on other machines reach this one. None if all run here."""
        if self.enter_commands:
            return None
        if self.team and len(self.hosts) > 1:
            return self.team.address
        return next(filter(None, map(_route_to_other_machine, self.hosts)), None)

    def describe(self) -> str:
        ranks = f"{self.ranks} rank{'s' * (self.ranks > 1)}"
        return f"{ranks} on {len(self.hosts)} host{'s' * (len(self.hosts) > 1)}"


def _imagined_hosts(options: Options) -> Counter[str]:
    """Fills the hosts in order, without looking them up."""
    slots = options.ranks_per_host or 1
    hosts = options.hosts or [Host(f"host{number}", slots) for number in range(options.np)]
    names = (host.name for host in hosts for _ in range(host.slots))
    if (used := Counter(itertools.islice(names, options.np))).total() < options.np:
        raise BenchUsageError(f"-np {options.np} is more than the {used.total()} slots of -H")
    return used


def _hostfile(hosts: list[Host]) -> str:
    """A path that every job can read while we live. The user's own may be a pipe."""
    with open(descriptor := memfd_create("hosts"), "w", closefd=False) as file:
        for host in hosts:
            details = {"public_addr": host.public_address, "user": host.user, "port": host.ssh_port}
            settings = (f"{key}={value}" for key, value in details.items() if value)
            print(join_address(host.name, host.slots), *settings, file=file)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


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
