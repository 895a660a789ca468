"""Starts each library's job on the chosen hosts, and gives its ranks commands."""

from kungfu.bench.launching._job import BenchJob
from kungfu.bench.launching._layout import HostLayout
from kungfu.bench.launching._libraries import KUNGFU, Gloo, Library
from kungfu.bench.launching._mpi import Mpi
from kungfu.bench.launching._namespaces import limited_hosts

__all__ = ["KUNGFU", "BenchJob", "Gloo", "HostLayout", "Library", "Mpi", "limited_hosts"]
