"""Starts and stops the launchers of one job, and keeps their output for errors."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import wait

from kungfu.bench.errors import BenchError
from kungfu.native.system_calls import die_with_parent, pidfd_open

_OUTPUT_SHOWN = 4000
# A launcher gives its ranks a few seconds of its own before it kills them.
_STOP_TIMEOUT = 15.0


@dataclass
class JobProcesses:
    """Commands that run at the same time, and what they add to the environment."""

    name: str
    commands: list[list[str]]
    variables: dict[str, str] = field(default_factory=dict)

    def start(self, stack: contextlib.ExitStack, variables: dict[str, str]) -> None:
        """Starts the commands, which are stopped when `stack` closes."""
        self._output = stack.enter_context(tempfile.TemporaryFile())
        self._processes: list[subprocess.Popen[bytes]] = []
        # Each becomes readable when its process ends, so that waiting takes no CPU.
        self.exits: list[int] = []
        stack.callback(self._stop)
        for command in self.commands:
            process = subprocess.Popen(
                command,
                env=os.environ | self.variables | variables,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # So that the job is stopped even if this command is killed.
                preexec_fn=partial(die_with_parent, os.getpid(), signal.SIGTERM),
            )
            self._processes.append(process)
            self.exits.append(pidfd_open(process.pid))

    def run_to_end(self, timeout: float, variables: dict[str, str]) -> float:
        """Runs a job that takes no commands, and returns the seconds that it took."""
        start = time.perf_counter()
        with contextlib.ExitStack() as stack:
            self.start(stack, variables)
            self.wait(timeout)
            return time.perf_counter() - start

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
        return BenchError(f"the {self.name} job {what}.{said}")

    def _stop(self) -> None:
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

    def _ended_within(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        return all(wait([descriptor], deadline - time.monotonic()) for descriptor in self.exits)
