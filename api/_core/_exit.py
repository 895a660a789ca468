"""Leaves the job when the process ends, and fails the process if that raises."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NoReturn

from kungfu.native import KungFuError, lib

# A script that is ending with an error may have left out calls that its open ones depend on.
_FAILING_SECONDS = 5.0
_exit_status: object = None


def leave_at_exit(leave: Callable[..., None]) -> None:
    """Registers `leave(abort=...)` to run at exit, ahead of the hooks registered so far."""
    _watch_sys_exit()
    atexit.unregister(hook := _hook_for(leave))
    atexit.register(hook)
    # A child of multiprocessing may end without running atexit.
    if _is_multiprocessing_child():
        from multiprocessing.util import Finalize

        Finalize(None, hook, exitpriority=-100)


def is_raising() -> bool:
    """Whether an error or a failing `sys.exit` is being handled, as in a `finally` block."""
    error = sys.exception()
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


def uncaught_error() -> BaseException | None:
    """For exit hooks: the exception that ended the script, if one did."""
    return getattr(sys, "last_value", None)


def closing_timeout() -> float | None:
    """How long to wait for unfinished calls. None is the group's timeout."""
    return _FAILING_SECONDS if _exit_status or is_raising() else None


@cache
def _watch_sys_exit() -> None:
    """Wraps `sys.exit`, since Python gives exit hooks no other way to learn the status."""

    @wraps(plain_exit := sys.exit)
    def watched_exit(status: Any = None, /) -> NoReturn:
        global _exit_status
        if threading.current_thread() is threading.main_thread():
            _exit_status = status
        plain_exit(status)

    sys.exit = watched_exit


@cache
def _hook_for(leave: Callable[..., None]) -> Callable[[], None]:
    def hook() -> None:
        try:
            leave(abort=uncaught_error() is not None)
        except (KungFuError, KeyboardInterrupt, SystemExit) as error:
            logging.getLogger("kungfu").error("%s: %s", type(error).__name__, error)
            _fail_at_exit()

    return hook


def _fail_at_exit() -> None:
    """For an exit hook, whose exceptions Python ignores: turns an exit status of 0 into 1."""
    if _is_multiprocessing_child():
        sys.stdout.flush()
        os._exit(1)
    lib.kf_fail_at_exit()


def _is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None
