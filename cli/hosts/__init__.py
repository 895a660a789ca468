"""Reaching hosts, and running processes on them. Nothing here knows of stores or the record."""

from kungfu.cli.hosts._discovery_script import DiscoveryError as DiscoveryError
from kungfu.cli.hosts._discovery_script import discover_hosts as discover_hosts
from kungfu.cli.hosts._host_agent import HostAgent as HostAgent
from kungfu.cli.hosts._host_agent import WorkerProcess as WorkerProcess
from kungfu.cli.hosts._input import LauncherInput as LauncherInput
from kungfu.cli.hosts._placement import PlacedHost as PlacedHost
from kungfu.cli.hosts._placement import addresses_on_interfaces as addresses_on_interfaces
from kungfu.cli.hosts._placement import leave_loopback as leave_loopback
from kungfu.cli.hosts._placement import place as place
