"""The processes of a job on this machine: their variables, the one at fault, and their end."""

import math
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple, Protocol, Self

from kungfu._core._launching._report import Ending, Report
from kungfu.cluster.environment import MAX_JOB_SIZE, OUR_LAUNCHER, Job, threads_for
from kungfu.native import KungFuError
from kungfu.native.cgroups import cpu_quota
from kungfu.native.system_calls import memfd_create

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.02
# How long the rank at fault has to fail after its victims: it may first run `finally` blocks.
_BLAME_SECONDS = 10.0
# How long ranks have to end after SIGTERM, and again after SIGKILL.
_STOP_SECONDS = 3.0
# It leads the ranks' process group, and kills that when its input ends: when the parent has died.
_GUARD = "import os; os.read(0, 1); os.killpg(0, 9)"


class Process(Protocol):
    def poll(self) -> int | None: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...


class Failure(NamedTuple):
    ending: Ending
    rank: int

    def as_error(self) -> KungFuError:
        status = self.ending.status
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        if self.ending.is_victim:
            how = "lost another rank"
        return KungFuError(f"rank {self.rank} {how}, so the job was stopped.")


class LocalJob(ExitStack):
    """The caller starts `processes` in the group of `guard`. None outlives the `with` block.

    `pause(seconds)` is how it waits.
    """

    def __init__(self, size: int, name: str, pause: Callable[[float], None] = time.sleep) -> None:
        super().__init__()
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(f"{name} must be the number of ranks, not {size!r}.")
        if not 1 <= size <= MAX_JOB_SIZE:
            raise ValueError(f"{name} is {size}, but must be from 1 to {MAX_JOB_SIZE}.")
        self._size, self._pause = int(size), pause
        self._id, self._secret = f"kungfu-{secrets.token_hex(8)}", secrets.token_hex(32).encode()
        self.processes: list[Process] = []
        self.reports: list[Report] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            # Bound but not listening: no other program is handed the port, yet rank 0 can take it.
            self._port = stack.enter_context(socket.socket())
            self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._port.bind((_HOST, 0))
            for _ in range(self._size):
                self.reports.append(Report(memfd_create("kungfu-report")))
                stack.callback(os.close, self.reports[-1].descriptor)
            command = [sys.executable, "-I", "-S", "-c", _GUARD]
            self.guard = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
            stack.enter_context(self.guard)
            self.push(stack.pop_all())
        self.callback(self._kill)
        return self

    def variables(self, rank: int) -> dict[str, str]:
        """What a rank gets on top of this process's environment."""
        size, store = self._size, f"unix://{self._id}"
        job = Job(rank, size, _HOST, 0, self._id, self._secret, store, 0, rank, size)
        quota = cpu_quota()
        threads = threads_for(size, len(os.sched_getaffinity(0)), quota.cpus if quota else None)
        # An outer job's variables must not steer this one.
        outer = "CONFIG_SERVER", "ELASTIC_MODE", "JOB_SECRET_FILE", "CUDA_VISIBLE_DEVICES"
        return {
            **job.to_environ(),
            **{f"KUNGFU_{name}": "" for name in outer},
            **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)),
            "MASTER_ADDR": _HOST,
            "MASTER_PORT": str(self._port.getsockname()[1]),
            "TORCHELASTIC_RUN_ID": f"{OUR_LAUNCHER}-{self._id}",
            "TORCHELASTIC_USE_AGENT_STORE": "False",
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads),
        }

    def enter_group(self) -> None:
        """For a forked rank, whose copy of the guard's input would keep that from ending."""
        os.setpgid(0, self.guard.pid)
        assert self.guard.stdin is not None
        self.guard.stdin.close()

    def wait(self) -> Failure | None:
        """Waits until all ranks have succeeded, or stops them and returns the one at fault."""
        try:
            return self._find_failure()
        finally:
            for process, report in zip(self.processes, self.reports, strict=True):
                # One that has failed is on its way out, and may finish its exit hooks.
                if not ((ending := report.ending()) and ending.status):
                    process.terminate()
            self._await_exits()

    def _find_failure(self) -> Failure | None:
        deadline = math.inf
        while True:
            statuses = [process.poll() for process in self.processes]
            failure = min(filter(None, map(self._failure_of, range(self._size))), default=None)
            if failure is not None:
                deadline = min(deadline, time.monotonic() + _BLAME_SECONDS)
                if not failure.ending.is_victim or time.monotonic() > deadline:
                    return failure
            if None not in statuses:
                return failure
            self._pause(_POLL_SECONDS)

    def _failure_of(self, rank: int) -> Failure | None:
        status, ending = self.processes[rank].poll(), self.reports[rank].ending()
        if ending and ending.status:
            return Failure(ending, rank)
        # Others fail when a rank dies, while one that fails after its function may be a victim.
        return Failure(Ending(False, math.inf if ending else 0, status), rank) if status else None

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.guard.pid, signal.SIGKILL)
        for process in self.processes:  # It may have left the group.
            process.kill()
        self._await_exits()

    def _await_exits(self) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        while None in [each.poll() for each in self.processes] and time.monotonic() < deadline:
            self._pause(_POLL_SECONDS)
