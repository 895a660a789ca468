"""Leaves the job when the process ends, or when its script has failed and it does not end."""

import atexit
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from kungfu._core._exit_status import (
    is_raising,
    note_exit,
    requested_status,
    uncaught_error,
    watch_system_exit,
)
from kungfu.native import KungFuError, lib

logger = logging.getLogger("kungfu")

# A script that is ending with an error may have left out calls that its open ones depend on.
_FAILING_SECONDS = 5.0
# How long after a script's failure its own exit hooks and threads may go on making calls.
_LINGER_SECONDS = 2.0
# The functions in which Python, on its way out, waits for threads and for child processes.
_JOINING = {"_shutdown", "_exit_function"}

has_given_up = False
_hooks: dict[Callable[..., None], Callable[[], None]] = {}
_hook_lock = threading.RLock()
_is_awaited = False


def leave_at_exit(leave: Callable[..., None]) -> None:
    """Registers `leave(abort=...)` to run at exit, ahead of the hooks registered so far."""
    watch_system_exit()
    _hooks[leave] = hook = _hooks.pop(leave, None) or (lambda: _run_hook(leave))
    atexit.unregister(hook)
    atexit.register(hook)
    # A child of multiprocessing may end without running atexit.
    if _is_multiprocessing_child():
        from multiprocessing.util import Finalize

        Finalize(None, hook, exitpriority=-100)


def end_after_failure() -> None:
    """For a process that others wait for: once its script has failed, nothing may hold it up."""
    global _is_awaited
    _is_awaited = True
    watch_system_exit()
    _watch_shutdown()
    if _is_multiprocessing_child():
        from multiprocessing.util import Finalize

        # Such a child may join its own children before its threads.
        Finalize(None, lambda: _start_watchdog(1) if is_raising() else None, exitpriority=100)


def closing_timeout() -> float | None:
    """How long to wait for unfinished calls. None is the group's timeout."""
    return _FAILING_SECONDS if requested_status() or is_raising() else None


@cache
def _watch_shutdown() -> None:
    """Wraps the first step of Python's exit, since no hook runs before threads are joined."""
    join_threads = vars(threading)["_shutdown"]

    def _shutdown() -> None:
        if _is_multiprocessing_child():  # It has caught the script's exception, and calls us.
            note_exit(getattr(sys._getframe().f_back, "f_locals", {}).get("exitcode"))
        if status := requested_status() or int(uncaught_error() is not None):
            _start_watchdog(status)
        join_threads()

    vars(threading)["_shutdown"] = _shutdown


def _start_watchdog(status: int) -> None:
    global _is_awaited
    if _is_awaited and not hasattr(sys, "ps1"):
        _is_awaited = False
        try:
            threading.Thread(None, _give_up, "kungfu-exit", [status], daemon=True).start()
        except RuntimeError:  # Early releases of Python 3.12 start no thread at exit.
            _leave_now()


def _give_up(status: int) -> None:
    """Leaves the job, and ends the process if it only waits for threads or children."""
    time.sleep(_LINGER_SECONDS)
    _leave_now()
    looks, main = 0, threading.main_thread()
    while looks < 2:
        time.sleep(0.5)
        frames = traceback.walk_stack(sys._current_frames().get(main.ident or 0))
        looks = looks + 1 if any(frame.f_code.co_name in _JOINING for frame, _ in frames) else 0
    children = sys.modules["multiprocessing"].active_children() if _has_multiprocessing() else []
    names = [each.name for each in (*threading.enumerate(), *children) if not each.daemon]
    logger.warning(
        "The script has failed, so the process ends without waiting any longer for %s.",
        ", ".join(name for name in names if name != main.name) or "its queues",
    )
    for end in (*(child.terminate for child in children), sys.stdout.flush, sys.stderr.flush):
        with suppress(OSError, ValueError):
            end()
    os._exit(status & 0xFF or 1)


def _leave_now() -> None:
    global has_given_up
    has_given_up = True
    for hook in reversed([*_hooks.values()]):
        hook()


def _run_hook(leave: Callable[..., None]) -> None:
    try:
        with _hook_lock:
            leave(abort=uncaught_error() is not None)
    except (KungFuError, KeyboardInterrupt, SystemExit) as error:
        logger.error("%s: %s", type(error).__name__, error)
        if not has_given_up:
            _fail_at_exit()


def _fail_at_exit() -> None:
    """For an exit hook, whose exceptions Python ignores: turns an exit status of 0 into 1."""
    if _is_multiprocessing_child():
        sys.stdout.flush()
        os._exit(1)
    lib.kf_fail_at_exit()


def _has_multiprocessing() -> bool:
    return "multiprocessing" in sys.modules


def _is_multiprocessing_child() -> bool:
    return _has_multiprocessing() and sys.modules["multiprocessing"].parent_process() is not None


def _after_fork() -> None:
    global _is_awaited, _hook_lock, has_given_up
    _is_awaited, has_given_up, _hook_lock = False, False, threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
