"""Finds this machine's addresses from its routes and interfaces, never from its name."""

import ipaddress
import socket
from collections.abc import Iterable

from kungfu.cluster._errors import ConfigurationError
from kungfu.transport.addresses import is_loopback, loopback, source_address


def address_towards(destinations: Iterable[str]) -> str | None:
    """The local address from which the first routable destination would be reached."""
    return next(filter(None, map(source_address, destinations)), None)


def interface_addresses(family: int) -> dict[str, str]:
    """One address for each interface that is up. IPv4 is preferred, and link-local is useless."""
    import psutil

    states = psutil.net_if_stats()
    chosen = {}
    for name, entries in psutil.net_if_addrs().items():
        usable = [
            entry.address
            for wanted in ([family] if family else [socket.AF_INET, socket.AF_INET6])
            for entry in entries
            if entry.family == wanted and not ipaddress.ip_address(entry.address).is_link_local
        ]
        if usable and (name not in states or states[name].isup):
            chosen[name] = usable[0]
    return chosen


def outward_address(family: int) -> str:
    """The address that other hosts most likely reach, for when there is no peer to route to."""
    found = {
        name: address
        for name, address in interface_addresses(family).items()
        if not is_loopback(address)
    }
    for name in _default_route_interfaces():
        if name in found:
            return found[name]
    if len(found) > 1:
        choices = ", ".join(f"{name} ({address})" for name, address in found.items())
        raise ConfigurationError(
            f"Cannot tell which of {choices} the other hosts reach. "
            "Set KUNGFU_NIC to the interface, or KUNGFU_HOST to the address."
        )
    return next(iter(found.values()), loopback(family))


def _default_route_interfaces() -> list[str]:
    # The kernel lists routes to one destination by rising metric.
    version4 = [row[0] for row in _table("route") if row[1] == row[7] == "00000000"]
    return version4 + [row[9] for row in _table("ipv6_route") if row[1] == "00"]


def _table(name: str) -> list[list[str]]:
    try:
        with open(f"/proc/net/{name}") as file:
            return [line.split() for line in file]
    except OSError:
        return []
