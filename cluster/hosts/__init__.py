"""Host lists and hostfiles, and the identity of a process on its host."""

from kungfu.cluster.hosts._host_list import MAX_HOSTFILE_BYTES as MAX_HOSTFILE_BYTES
from kungfu.cluster.hosts._host_list import Host as Host
from kungfu.cluster.hosts._host_list import parse_hostfile as parse_hostfile
from kungfu.cluster.hosts._host_list import parse_hosts as parse_hosts
from kungfu.cluster.hosts._host_list import read_hostfile as read_hostfile
from kungfu.cluster.hosts._process import ProcessIdentity as ProcessIdentity
from kungfu.cluster.hosts._process import this_process as this_process
