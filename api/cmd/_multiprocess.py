"""A job of forked children, with no launcher."""

import os
import traceback
from collections.abc import Callable
from multiprocessing.context import ForkProcess

import kungfu
from kungfu.native import KungFuError
from kungfu.native.system_calls import die_with_parent


class _ForkedRank(ForkProcess):
    def poll(self) -> int | None:
        return self.exitcode


def launch_multiprocess(f: Callable[[int], object], np: int) -> None:
    """Calls `f(rank)` in `np` forked processes, which form a job on this machine.

    If one fails, the others are stopped, and a `KungFuError` names it.
    """
    from kungfu._core import current_world
    from kungfu._core._launching import LocalJob

    if not callable(f):
        raise TypeError(f"f must be a function of the rank, not {type(f).__name__}.")
    job, parent = LocalJob(np, "np"), os.getpid()
    if current_world() is not None:
        raise KungFuError(
            "This process has joined a job, so its forked children cannot join another. "
            "Call launch_multiprocess before any other call, or after kf.shutdown()."
        )

    def run_rank(rank: int) -> None:
        die_with_parent(parent)
        job.enter_group()
        os.environ.update(job.variables(rank))
        with job.reports[rank].recording(traceback.print_exception):
            kungfu.init()
            f(rank)

    with job:
        for rank in range(np):
            (child := _ForkedRank(target=run_rank, args=[rank], name=f"rank {rank}")).start()
            job.processes.append(child)
        if failure := job.wait():
            raise failure.as_error()
