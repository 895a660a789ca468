"""The names that Horovod has for every framework: starting, stopping, ranks and process sets."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import kungfu
from kungfu import local_rank, local_size, rank, size
from kungfu._core import core_of, current_world, join_world
from kungfu.horovod._process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    registered,
    remove_process_set,
)
from kungfu.horovod._reduce_ops import Adasum, Average, Max, Min, Product, Sum
from kungfu.horovod._timeline import start_timeline, stop_timeline
from kungfu.info import nccl_built

__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "HostsUpdatedInterrupt",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]

# The same class, so that `except` catches every failed collective and keeps its details.
HorovodInternalError = kungfu.KungFuError


class HostsUpdatedInterrupt(RuntimeError):
    """For scripts that name it. A planned change raises another, which they cannot catch."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


def init(comm: Any = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Joins the job. Process sets can always be added later, so "dynamic" changes nothing."""
    if isinstance(process_sets, str) and process_sets.lower() != "dynamic":
        raise ValueError(f'process_sets must be a list or "dynamic", not {process_sets!r}')
    if not isinstance(comm, Iterable | None):
        raise ValueError(f"comm must be a list of ranks, not {comm!r}. KungFu does not use MPI.")
    kungfu.init()
    if comm is not None and list(comm) not in ([], list(range(size()))):
        raise NotImplementedError(
            "hvd.init(comm=...) with only some ranks is not supported. "
            "Call hvd.init() on every rank, and use process sets."
        )
    for process_set in () if isinstance(process_sets, str | None) else process_sets:
        if process_set is not global_process_set and process_set not in registered.values():
            add_process_set(process_set)


def shutdown() -> None:
    stop_timeline()
    for process_set in list(registered.values()):
        remove_process_set(process_set)
    kungfu.shutdown()


def is_initialized() -> bool:
    return current_world() is not None


def _hosts() -> list[Any]:
    return list(core_of(join_world()).layout.hosts)


def cross_rank() -> int:
    """This process's place among those with the same local rank."""
    hosts = [host for host, ranks in Counter(_hosts()).items() if ranks > local_rank()]
    return hosts.index(_hosts()[rank()])


def cross_size() -> int:
    """The number of processes with this one's local rank."""
    return sum(ranks > local_rank() for ranks in Counter(_hosts()).values())


def is_homogeneous() -> bool:
    """Whether every host has as many ranks as the others."""
    return len(set(Counter(_hosts()).values())) == 1


def cuda_built() -> bool:
    """True: CUDA tensors need no special build."""
    return True


def _not_used() -> bool:
    """False: KungFu has its own transport."""
    return False


mpi_built = mpi_enabled = mpi_threads_supported = gloo_built = gloo_enabled = _not_used
ddl_built = ccl_built = rocm_built = _not_used
