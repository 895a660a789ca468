"""Which ranks run on which host, how each host is reached, and the addresses its ranks use."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kungfu.cli._errors import CommandLineError, LaunchError
from kungfu.cli.agent import interface_addresses
from kungfu.cli.flags import LaunchOptions
from kungfu.cluster.hosts import Host
from kungfu.native.formatting import count_text
from kungfu.transport import join_address
from kungfu.transport.addresses import is_local, is_loopback, loopback, source_address, try_resolve


@dataclass(eq=False)
class PlacedHost:
    """A listed host, with its ranks and how it is reached."""

    host: Host
    ranks: range
    addresses: list[str]
    """Candidates, until the host has chosen one."""
    is_ours: bool = True
    """Whether this launcher starts its workers."""
    is_remote: bool = False


def place(options: LaunchOptions) -> list[PlacedHost]:
    """Fills the hosts in order. Hosts that get no rank are left out."""
    hosts = list(options.hosts) or [Host(loopback(options.family), options.size)]
    slots = sum(host.slots for host in hosts)
    if options.size > slots:
        first, short = hosts[0], options.size - slots
        raise CommandLineError(
            f"-np {options.size} needs {short} more than the hosts' {count_text(slots, 'slot')}. "
            f"Lower -np, or add slots, as in {join_address(first.name, first.slots + short)}"
        )
    if options.network_interfaces and options.started_on_each_host:
        raise CommandLineError(
            "-network-interfaces does not go with -self or -nic. "
            "List each host by its address on that network"
        )
    own = _own_host(hosts, options) if options.started_on_each_host else None
    placed_hosts = _fill(hosts, options, merge=own is None)
    for placed in placed_hosts:
        if own is not None:
            placed.is_ours = placed.host.name == own.name
        else:
            placed.is_remote = options.always_ssh or not _is_this_machine(placed, options.family)
        if placed.is_ours and not placed.is_remote and not placed.addresses:
            if not _is_our_hostname(name := placed.host.name):
                raise LaunchError(
                    f"cannot resolve the host name {name}. Check it, or list its address"
                )
            placed.addresses = [loopback(options.family)]
        if options.port_range is not None and len(placed.ranks) > len(options.port_range):
            raise CommandLineError(
                f"-port-range has {len(options.port_range)} port(s), but {placed.host.name} runs "
                f"{len(placed.ranks)} workers. Widen it"
            )
    return placed_hosts


def _fill(hosts: list[Host], options: LaunchOptions, merge: bool) -> list[PlacedHost]:
    chosen: dict[str, tuple[Host, list[str]]] = {}
    room = options.size
    for host in hosts:
        if room == 0:
            break
        used = min(host.slots, room)
        room -= used
        addresses = try_resolve(host.name, options.family)
        if not addresses and try_resolve(host.name, socket.AF_UNSPEC):
            family = "IPv6" if options.family == socket.AF_INET6 else "IPv4"
            raise CommandLineError(f"{host.name} has no {family} address. Change -ip-family")
        # Two names for one address are one host, or their workers would share ports and GPUs.
        key = addresses[0] if merge and addresses else host.name
        first = chosen[key][0] if key in chosen else replace(host, slots=0)
        chosen[key] = replace(first, slots=first.slots + used), addresses
    placed_hosts, start = [], 0
    for host, addresses in chosen.values():
        placed_hosts.append(PlacedHost(host, range(start, start + host.slots), addresses))
        start += host.slots
    return placed_hosts


def _is_this_machine(placed: PlacedHost, family: int) -> bool:
    name = placed.host.public_address or placed.host.name
    addresses = placed.addresses if name == placed.host.name else try_resolve(name, family)
    if any(map(is_local, addresses)) or _is_our_hostname(name):
        return True
    # Behind NAT, a machine does not have its own public address.
    return any(is_local(address) and not is_loopback(address) for address in placed.addresses)


def _is_our_hostname(name: str) -> bool:
    ours = socket.gethostname().lower()
    return name in (ours, ours.partition(".")[0], "localhost")


def _own_host(hosts: list[Host], options: LaunchOptions) -> Host:
    if options.own_host:
        what = f"-self {options.own_host}"
        for host in hosts:
            if options.own_host in (host.name, host.public_address):
                return host
        addresses = try_resolve(options.own_host, options.family)
    else:
        interfaces = interface_addresses()
        addresses = interfaces.get(options.interface or "", [])
        if not addresses:
            usable = ", ".join(name for name in interfaces if interfaces[name])
            raise CommandLineError(
                f"-nic {options.interface} has no address here. These do: {usable}"
            )
        what = f"-nic {options.interface} ({', '.join(addresses)})"
    listed = {host: try_resolve(host.name, options.family) for host in hosts}
    for address in addresses:
        for host in hosts:
            if address in listed[host]:
                return host
    if options.interface and not options.own_host:
        # Debian resolves a machine's own name to 127.0.1.1, which is on no interface.
        for host in hosts:
            if _is_our_hostname(host.name) and all(map(is_loopback, listed[host])):
                return host
    names = ", ".join(host.name for host in hosts[:8]) + ", ..." * (len(hosts) > 8)
    raise CommandLineError(f"{what} is none of the hosts ({names}). Name one of them with -self")


def addresses_on_interfaces(
    placed: PlacedHost, interfaces: Mapping[str, list[str]], options: LaunchOptions
) -> list[str]:
    """The host's addresses on those of -network-interfaces that it has, in the order given."""
    found = [address for name in options.network_interfaces for address in interfaces.get(name, [])]
    if usable := [address for address in found if try_resolve(address, options.family)]:
        return usable
    raise LaunchError(
        f"{placed.host.name} has no usable address on {' or '.join(options.network_interfaces)}. "
        f"These interfaces have addresses: {', '.join(filter(interfaces.get, interfaces))}"
    )


def leave_loopback(placed_hosts: Sequence[PlacedHost], options: LaunchOptions) -> None:
    """Gives this machine an address that other machines can reach, if its name has none."""
    elsewhere = [a for placed in placed_hosts for a in placed.addresses if not is_local(a)]
    for placed in placed_hosts:
        if not elsewhere or placed.is_remote or not all(map(is_loopback, placed.addresses)):
            continue
        if options.started_on_each_host and placed.host.name in (*placed.addresses, "localhost"):
            raise CommandLineError(
                f"other machines cannot reach {placed.host.name}. List that host by an address "
                "that they can reach"
            )
        if placed.is_ours and options.interface:
            placed.addresses = interface_addresses().get(options.interface) or placed.addresses
        elif placed.is_ours:
            placed.addresses = [source_address(elsewhere[0]) or placed.addresses[0]]
