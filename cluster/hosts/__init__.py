"""Host lists and hostfiles, and the identity of a process on its host."""

from kungfu.cluster.hosts._host_list import (
    MAX_HOSTFILE_BYTES,
    Host,
    parse_hostfile,
    parse_hosts,
    read_hostfile,
)
from kungfu.cluster.hosts._process import ProcessIdentity, this_process

__all__ = [
    "MAX_HOSTFILE_BYTES",
    "Host",
    "ProcessIdentity",
    "parse_hostfile",
    "parse_hosts",
    "read_hostfile",
    "this_process",
]
