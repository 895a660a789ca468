"""Starts each library's job on the chosen hosts, and gives its ranks commands."""

from kungfu.bench.launching._job import BenchJob, start_jobs
from kungfu.bench.launching._layout import HostLayout
from kungfu.bench.launching._libraries import (
    Gloo,
    KungFu,
    Library,
    kungfu_run_commands,
    require_torch,
)
from kungfu.bench.launching._mpi import Mpi
from kungfu.bench.launching._namespaces import limited_hosts
from kungfu.bench.launching._processes import run_to_end

__all__ = [
    "BenchJob",
    "Gloo",
    "HostLayout",
    "KungFu",
    "Library",
    "Mpi",
    "kungfu_run_commands",
    "limited_hosts",
    "require_torch",
    "run_to_end",
    "start_jobs",
]
