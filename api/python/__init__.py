"""KungFu's `kungfu.python`. The first call joins the job: importing does not."""

import ipaddress
import operator
import os
import zlib

import numpy as np

import kungfu as kf
from kungfu._core import last_world, session_of
from kungfu._core.membership import current_worker, detached
from kungfu.cluster.environment import read_integer
from kungfu.elastic._resizing import change_if_due, propose_size
from kungfu.python._throughput import (
    calc_stats,
    check_interference,
    log_stats,
    monitored_all_reduce,
    print_strategy_stats,
)
from kungfu.transport import host_of, split_address

__all__ = [
    "all_reduce_int_max",
    "calc_stats",
    "change_cluster",
    "check_interference",
    "current_cluster_size",
    "current_local_rank",
    "current_local_size",
    "current_rank",
    "detached",
    "init_progress",
    "log_stats",
    "monitored_all_reduce",
    "print_strategy_stats",
    "propose_new_size",
    "resize",
    "run_barrier",
    "uid",
]

current_rank = kf.rank
current_cluster_size = kf.size
current_local_rank = kf.local_rank
current_local_size = kf.local_size
run_barrier = kf.barrier


def all_reduce_int_max(x: int) -> int:
    return int(kf.all_reduce(np.array([operator.index(x)], np.int64), op="max")[0])


def uid() -> int:
    """An id that outlasts a change of rank: ip * 2**32 + port * 2**16 + first version."""
    if (worker := current_worker()) is not None:
        host, port = worker.endpoint
    else:
        address = session_of(last_world()).addresses[kf.rank()]
        host, port = host_of(address), split_address(address)[1]
    try:
        number = int(ipaddress.IPv4Address(host))
    except ValueError:
        number = zlib.crc32(host.encode())
    version = read_integer(os.environ, "KUNGFU_INIT_CLUSTER_VERSION") or 0
    return number << 32 | port << 16 | version & 0xFFFF


def init_progress() -> int:
    """What the workers before a reload passed to `change_cluster`, or else 0."""
    return read_integer(os.environ, "KUNGFU_INIT_PROGRESS") or 0


def propose_new_size(new_size: int) -> None:
    """Asks for a size, which the next `resize()` or `change_cluster()` brings about."""
    propose_size(new_size)


def resize(n: int | None = None) -> tuple[bool, bool]:
    """Makes any change that is due, and returns (changed, detached). Every rank calls it.

    With `n`, rank 0 first proposes that size. After a change the survivors come first, so the
    script takes its state from rank 0.
    """
    if n is None:
        return change_if_due(None)
    return change_if_due(None, lambda: _propose_together(n))


def change_cluster(progress: int) -> tuple[bool, bool]:
    """`resize()` for reload mode. After a change all exit, and new workers get `progress`."""
    if (progress := operator.index(progress)) < 0:
        raise ValueError(f"progress cannot be negative, but is {progress}")
    return change_if_due(progress)


def _propose_together(size: int) -> None:
    """Proposes from rank 0. A refusal raises on every rank, so that they stay in step."""
    refusal = None
    if kf.rank() == 0:
        try:
            propose_size(size)
        except (TypeError, ValueError) as error:
            refusal = error
    if (refusal := kf.broadcast_object(refusal)) is not None:
        raise refusal
