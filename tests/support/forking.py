"""Runs jobs whose ranks are forked from one server process, which pays for the imports once.

The ranks end as any script does, through the interpreter's own exit.
"""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

from kungfu.native.system_calls import pidfd_open
from support.jobs import identity, job_environment, rank_command

JOB_SECONDS = 100


def fork_job(function, hosts, *arguments, env=None):
    """As `jobs.ranks`, but waits. Fails unless every rank succeeds, and returns their outputs."""
    with tempfile.TemporaryDirectory() as folder:
        places = [identity(rank, hosts, folder) | (env or {}) for rank in range(len(hosts))]
        return fork(function, [(arguments, place) for place in places], [0] * len(hosts), folder)


def fork(function, children, statuses, folder):
    """Forks from a process that has loaded torch. Each child is its arguments and its variables."""
    try:
        return _run_children(_torch_server(), function, children, statuses, folder)
    except AssertionError:
        raise
    except BaseException:
        _torch_server.cache_clear()  # Its late answer must not reach the next test.
        raise


def fork_ranks(function, hosts, statuses=None, arguments=()):
    """As `fork_job`, without torch. Fails unless the ranks end with `statuses`, by default 0."""
    path = function.__code__.co_filename
    with tempfile.TemporaryDirectory() as folder, _start_server(path) as server:
        children = [(arguments, identity(rank, hosts, folder)) for rank in range(len(hosts))]
        return _run_children(server, function, children, statuses or [0] * len(hosts), folder)


def wait_or_kill(pid, deadline):
    """The exit status of a child, which is killed if it still runs at `deadline`."""
    with open(pidfd_open(pid)) as process:
        if not select.select([process], [], [], max(0, deadline - time.monotonic()))[0]:
            os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _run_children(server, function, children, statuses, folder):
    request = [function.__code__.co_filename, function.__name__, children, str(folder)]
    print(json.dumps(request), file=server.stdin, flush=True)
    got = json.loads(server.stdout.readline())
    outputs = [Path(folder, f"{rank}.log").read_text() for rank in range(len(children))]
    assert got == statuses, "\n".join([f"exit statuses {got}", *outputs])
    return outputs


def _start_server(test_file):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(rank_command(_serve, [test_file]), env=job_environment(), **pipes)


@cache
def _torch_server():
    server = _start_server(None)
    atexit.register(server.communicate)
    return server


def _serve(test_file):
    """Loads `test_file`, or torch if there is none, and then runs a job for each line of input."""
    loaded = test_file and runpy.run_path(test_file)
    if not loaded:
        import pytest  # noqa: F401
        import torch._dynamo  # noqa: F401  DDP and every optimizer load it.

    gc.freeze()  # Otherwise each rank spends a second on collecting at its exit.
    for line in sys.stdin:
        path, name, children, folder = json.loads(line)
        pids = []
        for rank, (arguments, variables) in enumerate(children):
            if not (pid := os.fork()):
                log = os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
                for descriptor in (1, 2):
                    os.dup2(log, descriptor)
                os.chdir(folder)
                os.environ.update(variables)
                return (loaded or runpy.run_path(path))[name](*arguments)
            pids.append(pid)
        deadline = time.monotonic() + JOB_SECONDS
        print(json.dumps([wait_or_kill(pid, deadline) for pid in pids]), flush=True)
