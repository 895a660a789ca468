"""Who is in the job: its hosts, its environment, and the stores where its ranks meet."""

from kungfu.cluster._discovery import discover_job
from kungfu.cluster._errors import ConfigurationError, RendezvousError, StoreError
from kungfu.cluster._hostfile import read_hostfile
from kungfu.cluster._hosts import Host, parse_hosts
from kungfu.cluster._job import Job
from kungfu.cluster._monitor import MONITOR_VARIABLE, Progress, read_progress, report_progress
from kungfu.cluster._open_store import open_store
from kungfu.cluster._rendezvous import Rendezvous
from kungfu.cluster._reports import lost_reports, mark_exited
from kungfu.cluster._settings import Settings
from kungfu.cluster._store import Store
from kungfu.cluster._store_server import StoreServer
from kungfu.cluster._variables import parse_duration
from kungfu.native._wording import name_ranks
from kungfu.transport._secret import read_secret

__all__ = [
    "MONITOR_VARIABLE",
    "ConfigurationError",
    "Host",
    "Job",
    "Progress",
    "Rendezvous",
    "RendezvousError",
    "Settings",
    "Store",
    "StoreError",
    "StoreServer",
    "discover_job",
    "lost_reports",
    "mark_exited",
    "name_ranks",
    "open_store",
    "parse_duration",
    "parse_hosts",
    "read_hostfile",
    "read_progress",
    "read_secret",
    "report_progress",
]
