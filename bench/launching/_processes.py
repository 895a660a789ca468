"""Starts and stops the launchers of one job, and keeps their output for errors."""

import contextlib
import os
import secrets
import select
import signal
import subprocess
import tempfile
import time
from functools import partial

from kungfu.bench.errors import BenchError
from kungfu.bench.launching._libraries import JobCommands
from kungfu.native.system_calls import die_with_parent, pidfd_open

_OUTPUT_SHOWN = 4000
# A launcher gives its ranks a few seconds of its own before it kills them.
_STOP_TIMEOUT = 15.0


class JobProcesses:
    def __init__(self, name: str, launch: JobCommands, variables: dict[str, str]) -> None:
        self._name = name
        self._output = tempfile.TemporaryFile()
        self._processes: list[subprocess.Popen[bytes]] = []
        # Each becomes readable when its process ends, so that waiting takes no CPU.
        self.exits: list[int] = []
        secret = {"KUNGFU_JOB_SECRET": secrets.token_hex(16)}
        try:
            for command in launch.commands:
                process = subprocess.Popen(
                    command,
                    env=secret | dict(os.environ) | launch.variables | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=self._output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                    # So that the job is stopped even if this command is killed.
                    preexec_fn=partial(die_with_parent, os.getpid(), signal.SIGTERM),
                )
                self._processes.append(process)
                self.exits.append(pidfd_open(process.pid))
        except BaseException:
            self.close()
            raise

    def wait(self, timeout: float) -> None:
        """Raises unless all end well in time."""
        if not self._ended_within(timeout):
            raise self.failure(f"did not end within {timeout:g} s")
        if statuses := [status for process in self._processes if (status := process.wait())]:
            raise self.failure(f"ended with status {statuses[0]}")

    def explain_early_end(self) -> BenchError:
        self._ended_within(_STOP_TIMEOUT)  # by when the launcher has said why
        return self.failure("ended early")

    def failure(self, what: str) -> BenchError:
        descriptor = self._output.fileno()
        start = max(0, os.fstat(descriptor).st_size - _OUTPUT_SHOWN)
        output = os.pread(descriptor, _OUTPUT_SHOWN, start).decode(errors="replace").strip()
        said = f" Its output ends:\n{output}" if output else ""
        return BenchError(f"the {self._name} job {what}.{said}")

    def close(self) -> None:
        for process in self._processes:
            process.terminate()
        self._ended_within(_STOP_TIMEOUT)
        for process in self._processes:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        for descriptor in self.exits:
            os.close(descriptor)
        self._output.close()

    def _ended_within(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        for descriptor in self.exits:
            waiter = select.poll()
            waiter.register(descriptor, select.POLLIN)
            if not waiter.poll(max(0.0, deadline - time.monotonic()) * 1000):
                return False
        return True


def run_to_end(name: str, launch: JobCommands, variables: dict[str, str], timeout: float) -> float:
    """Runs a job that takes no commands and must end well. Returns the seconds that it took."""
    start = time.perf_counter()
    with contextlib.closing(JobProcesses(name, launch, variables)) as processes:
        processes.wait(timeout)
        return time.perf_counter() - start
