"""Starts each library's job on the chosen hosts, and gives its ranks commands."""

from kungfu.bench.launching._job import BenchJob as BenchJob
from kungfu.bench.launching._layout import HostLayout as HostLayout
from kungfu.bench.launching._libraries import KUNGFU as KUNGFU
from kungfu.bench.launching._libraries import KUNGFU_BY_LINKS as KUNGFU_BY_LINKS
from kungfu.bench.launching._libraries import TORCH_NCCL as TORCH_NCCL
from kungfu.bench.launching._libraries import Awaited as Awaited
from kungfu.bench.launching._libraries import Gloo as Gloo
from kungfu.bench.launching._libraries import Library as Library
from kungfu.bench.launching._mpi import Mpi as Mpi
from kungfu.bench.launching._namespaces import limited_hosts as limited_hosts
