"""Names a process so that others on its machine can ask the kernel whether it still runs."""

import os
import socket
from typing import NamedTuple


class ProcessIdentity(NamedTuple):
    host_name: str
    pid: int
    # Ids are reused, but not within one tick of the clock.
    start_tick: int
    # Each of these names one boot of one machine, and a namespace in it.
    pid_space: str
    network: str

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host_name}"


def this_process() -> ProcessIdentity:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            boot = file.read().strip()
        pids, network = (f"{boot}/{os.stat(f'/proc/self/ns/{n}').st_ino}" for n in ("pid", "net"))
        # A /proc that was mounted for another pid namespace would describe other processes.
        if os.readlink("/proc/self") != str(os.getpid()):
            pids = ""
        return ProcessIdentity(socket.gethostname(), os.getpid(), _status("self")[1], pids, network)
    except OSError:
        return ProcessIdentity(socket.gethostname(), os.getpid(), 0, "", "")


def is_running(process: ProcessIdentity, observer: ProcessIdentity) -> bool | None:
    """Whether `process` still runs, or None if `observer`, the calling process, cannot see it."""
    if not process.pid_space or process.pid_space != observer.pid_space:
        return None
    try:
        state, start_tick = _status(str(process.pid))
    except (FileNotFoundError, ProcessLookupError):
        return False
    except OSError:
        return None
    return start_tick == process.start_tick and state not in b"ZX"


def _status(pid: str) -> tuple[bytes, int]:
    fields = read_stat(pid)
    return fields[0], int(fields[19])


def read_stat(pid: str) -> list[bytes]:
    """The fields of /proc/PID/stat after the command's name: state, parent, and so on."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()
