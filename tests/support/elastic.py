"""Elastic jobs of real launchers, which a test steers through their store and with signals."""

import json
import os
import runpy
import secrets
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil

from kungfu.cluster.membership import RecordStore, Resize
from kungfu.cluster.stores import open_store

WORKERS = str(Path(__file__).with_name("elastic_workers.py"))
SECRET = "test"
SETBACK = "goes back to its newest checkpoint"


class ElasticJob:
    """Its workers run a function of elastic_workers.py, and append their reports to one file."""

    def __init__(self, folder, stack, url, function, *arguments, env=None):
        self.folder, self.url, self.job_id = Path(folder), url, secrets.token_hex(4)
        self.launchers = {}
        self._program = [WORKERS, str(folder), function, json.dumps(arguments)]
        self._stack, self._env, self._reports = stack, env or {}, []
        (self.folder / "reports").touch()
        self._unread = stack.enter_context((self.folder / "reports").open("rb"))
        self._output = stack.enter_context((self.folder / "output").open("ab"))
        self._registry = None

    def launch(self, host, *flags, prefix=()):
        """Starts the job, or joins it, on the host with this number or address."""
        address = f"127.0.0.{host}" if isinstance(host, int) else host
        command = [*prefix, sys.executable, "-P", "-m", "kungfu.cli.run", "-q", "-self", address]
        command += ["-rendezvous", self.url, "-job-id", self.job_id, *map(str, flags)]
        if "-blacklist-cooldown-range" not in flags:
            command += ["-blacklist-cooldown-range", "0", "0"]
        env = {**os.environ, "KUNGFU_JOB_SECRET": SECRET, "OMP_NUM_THREADS": "1", **self._env}
        self.launchers[host] = launcher = subprocess.Popen(
            [*command, sys.executable, "-P", *self._program],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
        )
        self._stack.callback(kill_tree, launcher)
        return launcher

    @property
    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    @property
    def registry(self):
        if self._registry is None:
            store = open_store(self.url, job_id=self.job_id, secret=SECRET.encode(), timeout=60)
            self._registry = RecordStore(self._stack.enter_context(store))
        return self._registry

    def resize(self, size):
        self.registry.apply(Resize(size))

    def reports(self, event, **facts):
        # A report is one small append, so it is there whole or not at all.
        self._reports += map(json.loads, self._unread.read().splitlines())
        wanted = {"event": event, **facts}.items()
        return [report for report in self._reports if wanted <= report.items()]

    def until(self, condition, what, timeout=90):
        deadline = time.monotonic() + timeout
        while True:
            is_over = all(launcher.poll() is not None for launcher in self.launchers.values())
            if result := condition():
                return result
            assert not is_over and time.monotonic() < deadline, f"no {what}:\n{self.output[-8000:]}"
            time.sleep(0.01)

    def training(self, size=None, after=-1):
        """Waits for a version newer than `after` to have taken a step, and returns its reports."""

        def newest():
            steps = self.reports("stepped")
            version = max((report["version"] for report in steps), default=-1)
            ranks = sorted(self.reports("stepped", version=version), key=lambda r: r["rank"])
            is_whole = ranks and len(ranks) == ranks[0]["size"]
            return is_whole and version > after and size in (None, len(ranks)) and ranks

        return self.until(newest, f"version after {after} of size {size}")

    def signal(self, worker, number=signal.SIGKILL):
        (started,) = self.reports("started", worker=worker)
        with suppress(psutil.NoSuchProcess):
            # The id may since have gone to a stranger.
            process = psutil.Process(started["pid"])
            if str(self.folder) in process.cmdline():
                process.send_signal(number)

    def finish(self, *hosts):
        """Lets training end. Fails unless these hosts' launchers succeed."""
        (self.folder / "stop").touch()
        for host in hosts:
            assert self.launchers[host].wait(90) == 0, self.output[-8000:]

    def check_weights(self, size):
        """Every membership began with, and the last ended with, an undisturbed run's state."""
        replay = runpy.run_path(WORKERS)["replay"]
        entries, ends = self.reports("entered"), self.reports("finished")
        assert len(ends) == size, self.output[-8000:]
        for version in {entry["version"] for entry in entries}:
            alike = {
                (e["step"], e["digest"], e["size"]) for e in entries if e["version"] == version
            }
            assert len(alike) == 1, f"version {version} began with {alike}"
        assert len({(end["step"], end["digest"]) for end in ends}) == 1
        steps = [entry["step"] for entry in sorted(entries, key=lambda entry: entry["version"])]
        setbacks = sum(later < earlier for earlier, later in pairwise(steps))
        said = self.output.count(SETBACK)
        assert setbacks <= said, "a commit that every rank had was lost"
        weights, trail = replay(ends[0]["step"])
        assert ends[0]["trail"] == trail, "the steps did not have the samples that they should"
        error = max(abs(a - b) for a, b in zip(ends[0]["weights"], weights, strict=True))
        assert error < 1e-9
        return error


def kill_tree(launcher):
    """As when its machine loses power."""
    if launcher.poll() is None:
        root = psutil.Process(launcher.pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    launcher.wait()


@contextmanager
def elastic_job(folder, function="train", *arguments, url=None, env=None):
    with ExitStack() as stack:
        url = url or f"file://{folder}/store"
        yield ElasticJob(folder, stack, url, function, *arguments, env=env)
