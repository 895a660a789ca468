"""As `nursery.fork_job`, for ranks that need no torch. The test's module is imported only once."""

import gc
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path

from support import jobs
from support.nursery import _SECONDS, _end


def fork_ranks(function, hosts, statuses=None):
    """Fails unless the ranks end with `statuses`, by default 0. Returns their outputs."""
    with tempfile.TemporaryDirectory() as folder:
        request = function.__code__.co_filename, function.__name__, hosts, folder
        with jobs.ranks(_fork, [0], *request) as (parent,):
            got = parent.await_report("ended", _SECONDS + 15)["statuses"]
        outputs = [Path(folder, f"{rank}.log").read_text() for rank in range(len(hosts))]
    assert got == (statuses or [0] * len(hosts)), "\n".join([f"exit statuses {got}", *outputs])
    return outputs


def _fork(path, name, hosts, folder):
    namespace, pids = runpy.run_path(path), []
    gc.freeze()
    for rank in range(len(hosts)):
        if not (pid := os.fork()):
            log = os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT)
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log, stream.fileno())
            os.environ.update(jobs.identity(rank, hosts, folder))
            return namespace[name]()
        pids.append(pid)
    deadline = time.monotonic() + _SECONDS
    jobs.report("ended", statuses=[_end(pid, deadline) for pid in pids])
