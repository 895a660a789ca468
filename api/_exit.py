"""Leaves the job when the process ends, and fails the process if that raises."""

import atexit
import ctypes
import logging
import os
import sys
from collections.abc import Callable
from functools import cache

from kungfu.native import KungFuError


def leave_at_exit(leave: Callable[..., None]) -> None:
    """Calls `leave(in_a_hurry=...)` before the exit hooks that are registered so far."""
    atexit.unregister(hook := _hook_for(leave))
    atexit.register(hook)
    # A child of multiprocessing may end without running atexit.
    if _is_multiprocessing_child():
        from multiprocessing.util import Finalize

        Finalize(None, hook, exitpriority=-100)


@cache
def _hook_for(leave: Callable[..., None]) -> Callable[[], None]:
    def hook() -> None:
        try:
            # The interpreter sets this when it prints an uncaught exception.
            leave(in_a_hurry=hasattr(sys, "last_value"))
        except KungFuError as error:
            logging.getLogger("kungfu").error("%s: %s", type(error).__name__, error)
            fail_at_exit()

    return hook


def fail_at_exit() -> None:
    """For an exit hook, whose exceptions Python ignores: makes the exit status 1."""
    if _is_multiprocessing_child():
        sys.stdout.flush()
        os._exit(1)
    # The C library calls this once Python has run the other hooks and closed its files.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)


def _is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None
