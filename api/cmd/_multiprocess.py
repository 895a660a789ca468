"""A job of forked children, with no launcher."""

import multiprocessing
import operator
import os
import secrets
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import kungfu
from kungfu.cluster.environment import MAX_JOB_SIZE, Job
from kungfu.native import KungFuError
from kungfu.native.system_calls import die_with_parent

# The status of a rank that failed only because it lost another: EX_TEMPFAIL.
_LOST_PEER_STATUS = 75
# How long the rank at fault has to end after its victims, and every rank after SIGTERM.
_GRACE_SECONDS = 3.0


def launch_multiprocess(f: Callable[[int], object], np: int) -> None:
    """Calls `f(rank)` in `np` forked processes, which form a job on this machine.

    If one fails, the others are stopped, and a `KungFuError` names it.
    """
    from kungfu._core import current_world

    if not callable(f):
        raise TypeError(f"f must be a function of the rank, not {type(f).__name__}.")
    if not 1 <= operator.index(np) <= MAX_JOB_SIZE:
        raise ValueError(f"np is {np}, but must be from 1 to {MAX_JOB_SIZE}.")
    if current_world() is not None:
        raise KungFuError(
            "This process has joined a job, so its forked children cannot join another. "
            "Call launch_multiprocess before any other call, or after kf.shutdown()."
        )
    name, secret = f"kungfu-{secrets.token_hex(8)}", secrets.token_hex(32).encode()
    context = multiprocessing.get_context("fork")
    children: list[BaseProcess] = []
    try:
        for rank in range(np):
            job = Job(rank, np, "127.0.0.1", 0, name, secret, f"unix://{name}", 0, rank, np)
            child = context.Process(target=_work, args=(f, job, os.getpid()), name=f"rank {rank}")
            child.start()
            children.append(child)
        culprit = _find_failure(children)
    finally:
        _stop(children)
    if culprit is not None:
        status = culprit.exitcode or 0
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        if status == _LOST_PEER_STATUS:
            how = "lost another rank"
        raise KungFuError(f"{culprit.name} {how}, so the job was stopped.")


def _work(f: Callable[[int], object], job: Job, parent: int) -> None:
    die_with_parent(parent)
    # An outer job's variables must not steer this one.
    os.environ.update(job.to_environ(), KUNGFU_CONFIG_SERVER="", KUNGFU_ELASTIC_MODE="")
    try:
        kungfu.init()
        f(job.rank)
    except kungfu.PeerLostError:
        traceback.print_exc()
        sys.exit(_LOST_PEER_STATUS)


def _find_failure(children: Sequence[BaseProcess]) -> BaseProcess | None:
    """The child at fault, or None once all have succeeded. The first to fail may be a victim."""
    deadline = float("inf")
    while True:
        statuses = {child: child.exitcode for child in children}
        failed = [child for child, status in statuses.items() if status]
        running = [child.sentinel for child, status in statuses.items() if status is None]
        if at_fault := [child for child in failed if statuses[child] != _LOST_PEER_STATUS]:
            return at_fault[0]
        if failed:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if not running or time.monotonic() >= deadline:
            return failed[0] if failed else None
        wait(running, 0.1)  # A grandchild can hold a sentinel open after its parent's death.


def _stop(children: Sequence[BaseProcess]) -> None:
    for end in (BaseProcess.terminate, BaseProcess.kill):
        for child in children:
            end(child)
        deadline = time.monotonic() + _GRACE_SECONDS
        for child in children:
            child.join(max(0, deadline - time.monotonic()))
