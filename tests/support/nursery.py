"""Jobs whose ranks are forked from one process, so that only one spends seconds on loading torch.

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
from support.jobs import _command, _environment, identity

_SECONDS = 100


def fork_job(function, hosts, *arguments, env=None):
    """As `jobs.ranks`, but waits. Fails unless every rank succeeds, and returns their outputs."""
    with tempfile.TemporaryDirectory() as folder:
        places = [identity(rank, hosts, folder) | (env or {}) for rank in range(len(hosts))]
        return fork(function, [(arguments, place) for place in places], [0] * len(hosts), folder)


def fork(function, children, statuses, folder):
    """Each child is its arguments and its variables. They run in `folder`."""
    request = [function.__code__.co_filename, function.__name__, children, str(folder)]
    nursery = _nursery()
    try:
        print(json.dumps(request), file=nursery.stdin, flush=True)
        got = json.loads(nursery.stdout.readline())
    except BaseException:
        _nursery.cache_clear()  # Its late answer must not reach the next test.
        raise
    outputs = [Path(folder, f"{rank}.log").read_text() for rank in range(len(children))]
    assert got == statuses, "\n".join([f"exit statuses {got}", *outputs])
    return outputs


@cache
def _nursery():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(_command(_fork_on_request, ()), env=_environment({}), **pipes)
    atexit.register(process.communicate)
    return process


def _fork_on_request():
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
                return runpy.run_path(path)[name](*arguments)
            pids.append(pid)
        deadline = time.monotonic() + _SECONDS
        print(json.dumps([_end(pid, deadline) for pid in pids]), flush=True)


def _end(pid, deadline):
    with open(pidfd_open(pid)) as process:
        if not select.select([process], [], [], max(0, deadline - time.monotonic()))[0]:
            os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
