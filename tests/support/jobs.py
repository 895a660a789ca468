"""Runs a function of a test module as the ranks of a real job."""

import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

_TESTS = str(Path(__file__).parents[1])


def rank_command(function, arguments):
    path = function.__code__.co_filename
    return [
        sys.executable,
        "-P",
        "-m",
        "support.jobs",
        path,
        function.__name__,
        json.dumps(arguments),
    ]


def job_environment(extra=None):
    paths = os.pathsep.join(filter(None, [_TESTS, os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", **(extra or {})}


def launch(function, slots, *arguments, env=None, flags=(), timeout=110):
    """Under kungfu-run, with `slots` ranks on each host. Fails unless every rank succeeds."""
    hosts = ",".join(f"127.0.0.{host + 1}:{count}" for host, count in enumerate(slots))
    launcher = [sys.executable, "-P", "-m", "kungfu.cli.run", "-q", "-np", str(sum(slots))]
    done = subprocess.run(
        [*launcher, "-H", hosts, *flags, *rank_command(function, arguments)],
        env=job_environment(env),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-8000:]
    return done


class Rank:
    """A process that no launcher will stop, so a test sees what it does by itself."""

    def __init__(self, command, env, log):
        self._log = log
        with log.open("a") as output:
            self.process = subprocess.Popen(command, env=env, stdout=output, stderr=output)

    @property
    def output(self):
        return self._log.read_text()

    def reports(self, event):
        lines = self.output.split("\n")[:-1]
        found = [json.loads(line) for line in lines if line.startswith('{"event"')]
        return [entry for entry in found if entry["event"] == event]

    def await_report(self, event, timeout=60):
        deadline = time.monotonic() + timeout
        while True:
            has_ended = self.process.poll() is not None
            if found := self.reports(event):
                return found[0]
            assert not has_ended and time.monotonic() < deadline, f"no {event}:\n{self.output}"
            time.sleep(0.01)

    def succeed(self, timeout=60):
        assert self.process.wait(timeout) == 0, self.output


def identity(rank, hosts, folder):
    host = hosts[rank]
    return {
        "KUNGFU_RANK": str(rank),
        "KUNGFU_SIZE": str(len(hosts)),
        "KUNGFU_SELF_SPEC": f"127.0.0.{host + 1}:0" if isinstance(host, int) else f"{host}:0",
        "KUNGFU_RENDEZVOUS": f"file://{folder}/store",
        "KUNGFU_JOB_ID": "test",
        "KUNGFU_JOB_SECRET": "test",
    }


@contextmanager
def ranks(function, hosts, *arguments, env=None, prefixes=None):
    """`hosts` gives each rank's host, as a number or an address. Ends those that are left."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        started = []
        for rank in range(len(hosts)):
            variables = identity(rank, hosts, folder) | (env or {})
            command = [*(prefixes[rank] if prefixes else ()), *rank_command(function, arguments)]
            started.append(Rank(command, job_environment(variables), Path(folder, str(rank))))
            stack.callback(started[-1].process.wait)
            stack.callback(started[-1].process.kill)
        yield started


def report(event, **facts):
    """From a rank to its test. The clock is the same in every process."""
    line = json.dumps({"event": event, "time": time.monotonic(), **facts}) + "\n"
    os.write(1, line.encode())


def report_error(error):
    report("error", type=type(error).__name__, text=str(error), ranks=getattr(error, "ranks", None))


if __name__ == "__main__":
    runpy.run_path(sys.argv[1])[sys.argv[2]](*json.loads(sys.argv[3]))
