"""This machine's network interfaces."""

import ipaddress
import socket

from kungfu.transport.addresses import is_loopback

__all__ = ["interface_addresses", "outward_interfaces"]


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


def outward_interfaces(family: int) -> dict[str, str]:
    """Those that other hosts most likely reach: the default route's, or else all but loopback."""
    found = {name: ip for name, ip in interface_addresses(family).items() if not is_loopback(ip)}
    for name in _default_route_interfaces():
        if name in found:
            return {name: found[name]}
    return found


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
