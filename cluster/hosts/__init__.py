"""Host lists, and this machine's addresses and processes."""

from kungfu.cluster.hosts._hostfile import MAX_BYTES, parse_hostfile, read_hostfile
from kungfu.cluster.hosts._hosts import Host, parse_hosts
from kungfu.cluster.hosts._process import Process, this_process

__all__ = [
    "MAX_BYTES",
    "Host",
    "Process",
    "parse_hostfile",
    "parse_hosts",
    "read_hostfile",
    "this_process",
]
