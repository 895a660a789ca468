"""Elastic jobs whose ranks resize and kill themselves, at set steps."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import kungfu as kf
from support.jobs import job_environment, rank_command


def launch(function, flags, *arguments):
    """Only a worker that was killed may fail, although the job would outlive others too."""
    command = [sys.executable, "-P", "-m", "kungfu.cli.run", "-q", *flags]
    command += rank_command(function, arguments)
    done = subprocess.run(
        command, env=job_environment(), capture_output=True, text=True, timeout=110
    )
    output = done.stdout[-4000:] + done.stderr[-8000:]
    assert done.returncode == 0 and "Traceback" not in done.stdout + done.stderr, output


def die_once(folder, name, rank):
    """Once, although a rollback brings the survivors to the same step again."""
    marker = Path(folder, f"died {name}")
    if kf.rank() == rank and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def await_change(commit):
    """Ends only by the change, which unwinds the training function."""
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        commit()
        time.sleep(0.05)
    raise TimeoutError("the membership did not change")


def resize(size, commit):
    if kf.rank() == 0:
        kf.elastic.propose_size(size)
    await_change(commit)
