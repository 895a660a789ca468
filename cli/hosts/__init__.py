"""Reaching hosts, and running processes on them. Nothing here knows of stores or the record."""

from kungfu.cli.hosts._discovery_script import DiscoveryError, discover_hosts
from kungfu.cli.hosts._host_agent import HostAgent, WorkerProcess
from kungfu.cli.hosts._placement import PlacedHost, addresses_on_interfaces, leave_loopback, place

__all__ = [
    "DiscoveryError",
    "HostAgent",
    "PlacedHost",
    "WorkerProcess",
    "addresses_on_interfaces",
    "discover_hosts",
    "leave_loopback",
    "place",
]
