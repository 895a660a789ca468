"""Waits for the kernels of calls that have returned, so that their results can be trusted.

It covers every group of the process, since one's result is often another's input. A collective
must follow: a kernel also ends with garbage, and no error, if a peer's is aborted.
"""

import asyncio
import math
import time
from collections.abc import Iterator

from kungfu.collective._errors import CollectiveTimeoutError
from kungfu.collective.engine._engine import gpu_engines
from kungfu.transport.arguments import check_timeout
from kungfu.transport.timers import Deadline


def finish_gpu_calls(timeout: float | None = None, *, repeats_errors: bool = True) -> None:
    """Raises if a result is garbage. Without `repeats_errors`, only if the script cannot know."""
    for pause in _pauses(timeout, repeats_errors):
        time.sleep(pause)


async def await_gpu_calls(timeout: float | None) -> None:
    for pause in _pauses(timeout, repeats_errors=False):
        await asyncio.sleep(pause)


def _pauses(timeout: float | None, repeats_errors: bool) -> Iterator[float]:
    deadline = Deadline(check_timeout(timeout, math.inf))  # Each kernel has its own too.
    for engine, launches in [(each, each.nccl.launches) for each in tuple(gpu_engines)]:
        while not engine.is_forked and engine.nccl.finished < launches:
            if engine.nccl.is_aborted:
                is_known = engine.unreported.has_raised_since(engine.nccl.last_offer)
                if is_known and not repeats_errors:
                    break
                engine.unreported.note_raised()
                raise engine.error_for("A call on the GPU")
            if not deadline.time_left:
                raise CollectiveTimeoutError(
                    f"The GPU has not finished earlier calls within {deadline.timeout:g} s, so "
                    "this rank has not entered the barrier. Look for a stuck kernel."
                )
            yield min(2e-5 + deadline.waited / 8, 1e-3)
