"""A small training script with checkpoints, into which a test puts faults, and its launcher."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

import kungfu as kf
from support.jobs import job_environment, rank_command

TWO_HOSTS = "-np 2 -H 127.0.0.1:1,127.0.0.2:1"


def start(function, flags, *arguments):
    command = [sys.executable, "-P", "-m", "kungfu.cli.run", "-q", *flags.split()]
    return subprocess.Popen(
        command + rank_command(function, [str(x) if isinstance(x, Path) else x for x in arguments]),
        env=job_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(launcher, status):
    """The job's output, once it has ended with `status`."""
    try:
        output = launcher.communicate(timeout=100)[0]
    finally:
        launcher.kill()
    assert launcher.returncode == status, output[-8000:]
    return output


def run_job(status, function, flags, *arguments):
    return finish(start(function, flags, *arguments), status)


def new_state(**fields):
    return kf.elastic.State(step=0, weights=np.ones(3), **fields)


def take_step(state):
    state.step += 1
    state.weights += kf.all_reduce(np.full(3, float(state.step)), op="max")


@kf.elastic.run
def train(state, steps, *, checkpoint=False, after_commit=lambda: None):
    while state.step < steps:
        take_step(state)
        state.commit(checkpoint=checkpoint)
        after_commit()


def saved_step(folder):
    """That of the newest checkpoint, whose weights must be those of an undisturbed run."""
    state = new_state()
    state.load_checkpoint(folder)
    assert state.weights.tolist() == [1 + sum(range(state.step + 1))] * 3
    return state.step


def is_first_time(folder, name):
    try:
        Path(folder, name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def during_writes(action):
    """Calls `action` when a checkpoint's bytes have been written, and it has no name yet."""
    sync = os.fsync

    def disturbed(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".tmp"):
            action()
        sync(descriptor)

    os.fsync = disturbed
