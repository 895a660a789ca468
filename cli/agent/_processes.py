"""Keeping hold of every descendant, including those that start a session or lose their parent."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Mapping

from kungfu.native.system_calls import adopt_orphans

# A process stuck in a driver or on a dead file server can outlast SIGKILL for ever.
KILL_TIMEOUT = 5.0
# The states of /proc/PID/stat in which a process does nothing until something else lets it.
_FROZEN_STATES = {
    b"T": "stopped by a signal",
    b"t": "stopped by a debugger",
    b"D": "stuck in the kernel, as on a file server or a driver",
}


def _all_processes() -> Iterator[tuple[int, list[bytes]]]:
    """Each id, with the fields of its stat after the name: state, parent, group, session..."""
    for entry in os.listdir("/proc"):
        if entry.isdigit():
            with contextlib.suppress(OSError), open(f"/proc/{entry}/stat", "rb") as file:
                if fields := file.read().rpartition(b")")[2].split():
                    yield int(entry), fields


def frozen_processes(sessions: Mapping[int, int]) -> list[tuple[int, int, str, int]]:
    """The worker, id, state and CPU ticks of each frozen process, given workers by session."""
    return [
        (sessions[int(stat[3])], pid, _FROZEN_STATES[stat[0]], int(stat[11]) + int(stat[12]))
        for pid, stat in _all_processes()
        if stat[0] in _FROZEN_STATES and int(stat[3]) in sessions
    ]


def descendants(session: int | None = None) -> list[int]:
    """Our descendants, or only those in one worker's session and their own descendants."""
    children: dict[int, list[int]] = {}
    members = set()
    for pid, stat in _all_processes():
        children.setdefault(int(stat[1]), []).append(pid)
        if int(stat[3]) == session:
            members.add(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:
        if pid in members:
            members.update(children.get(pid, ()))
        found.extend(children.pop(pid, ()))
    return found if session is None else [pid for pid in found if pid in members]


def signal_descendants(*numbers: int, session: int | None = None) -> None:
    for pid in descendants(session):
        for number in numbers:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)


def reap() -> tuple[dict[int, int], bool]:
    """Returns the children that ended, with the status or minus the signal, and if any remain."""
    ended: dict[int, int] = {}
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return ended, False
        if pid == 0:
            return ended, True
        ended[pid] = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def kill_descendants() -> None:
    deadline = time.monotonic() + KILL_TIMEOUT
    while reap()[1] and time.monotonic() < deadline:
        signal_descendants(signal.SIGKILL)
        time.sleep(0.01)


def fork_guard() -> None:
    """Forks, and returns in the child. If either process is killed, the other still cleans up."""
    adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # While it is ignored, there is no waiting.
    child = os.fork()
    if child == 0:
        with contextlib.suppress(OSError):
            os.setsid()
        adopt_orphans()
        return
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: os.kill(child, received))
    _, status = os.waitpid(child, 0)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    kill_descendants()
    os._exit(1 if status else 0)
