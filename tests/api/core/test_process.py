"""A rank's process: threads that outlast its script, its own children, and green threads."""

import atexit
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from subprocess import PIPE, STDOUT
from types import SimpleNamespace

import pytest
import torch.distributed as dist

import kungfu as kf
from kungfu.collective.group import GroupCore
from kungfu.native import lib
from support.forking import fork, fork_job
from support.jobs import identity, job_environment
from support.services import free_port, running

FORK = multiprocessing.get_context("fork")


@pytest.mark.slow
def test_a_failed_script_ends_whatever_holds_its_process(tmp_path):
    hows = {"thread": 1, "pool": 3, "process": 4, "child": 1, "backend": 1, "hook": 5, "fine": 0}
    children, statuses = [], []
    for how, status in hows.items():
        (folder := tmp_path / how).mkdir()
        children += [([rank, how, status], identity(rank, [0, 0], folder)) for rank in (0, 1)]
        statuses += [0, status]
    outputs = fork(fails_and_lingers, children, statuses, tmp_path)
    assert "without waiting any longer for prefetch" in outputs[1]
    assert "the hook has finished" in outputs[11]


def fails_and_lingers(rank, how, status):
    if how == "child":
        (child := FORK.Process(target=fails_and_lingers, args=[rank, "process", status])).start()
        child.join()
        raise SystemExit(child.exitcode)
    if how == "backend":
        dist.init_process_group("kungfu", f"file://{os.getcwd()}/torch", rank=rank, world_size=2)
    barrier = dist.barrier if how == "backend" else kf.barrier
    barrier()
    if how == "fine":  # A script that has not failed may leave its work to a thread.
        return threading.Timer(4 * rank, barrier).start()
    if rank == 0:
        with pytest.raises(kf.PeerLostError, match="rank 1"):
            barrier()
        os._exit(0)  # Unloading torch would take longer than all the rest.
    if how == "pool":
        ThreadPoolExecutor().submit(time.sleep, 1000)
    elif how == "process":
        FORK.Process(target=time.sleep, args=[100]).start()
    elif how == "hook":
        atexit.register(lambda: time.sleep(4) or print("the hook has finished"))
    else:
        threading.Thread(target=time.sleep, args=[1000], name="prefetch").start()
    raise ValueError if status == 1 else SystemExit(status)


def test_ranks_that_outnumber_the_cpus_of_their_quota_hardly_spin():
    fork_job(waits_under_quotas, [0, 0])


def waits_under_quotas():
    os.cpu_count = lambda: 64
    joining = sys.modules[GroupCore.__module__.replace("_core", "_joining")]
    own_group = int(os.environ["KUNGFU_RANK"])
    for cpus, group, spin in [(2, 7, 500e-6), (1, own_group, 500e-6), (1.5, 7, 10e-6)]:
        joining.cpu_quota = partial(SimpleNamespace, cpus=cpus, group=group)
        joining._machine_and_quotas.cache_clear()
        kf.barrier()
        assert lib.kf_spin_seconds() == pytest.approx(spin)
        kf.shutdown()


CHILDREN = """
import multiprocessing, os, subprocess, sys
from concurrent.futures import ProcessPoolExecutor
import kungfu as kf

def place():
    return kf.rank(), kf.size(), kf.local_rank(), kf.local_size()

def as_helper():
    kf.init()
    try:
        kf.barrier()
    except kf.KungFuError as error:
        assert "Make collective calls in the parent" in str(error), error
        return place()

if sys.argv[1:] == ["helper"]:
    print(as_helper())
elif __name__ == "__main__":
    expected = int(os.environ["KUNGFU_RANK"]), 2, int(os.environ["KUNGFU_LOCAL_RANK"]), 2
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as early:
        assert early.submit(place).result() == expected
    kf.init()
    os.environ.update(RANK=str(kf.rank()), WORLD_SIZE="2")
    if kf.rank():
        with multiprocessing.get_context("spawn").Pool(1) as late:
            assert late.apply(as_helper) == expected
    else:
        said = subprocess.check_output([sys.executable, __file__, "helper"], text=True)
        assert said.strip() == str(expected), said
    kf.barrier()
"""


@pytest.mark.parametrize("flags", [[], ["-min-np", "2"]])
def test_children_get_their_parents_place_and_make_no_call(tmp_path, flags):
    (script := tmp_path / "train.py").write_text(CHILDREN)
    launcher = [sys.executable, "-P", "-m", "kungfu.cli.run", "-q", "-np", "2", *flags]
    done = subprocess.run([*launcher, sys.executable, script], capture_output=True, timeout=100)
    assert done.returncode == 0 and b"Traceback" not in done.stderr, done.stderr.decode()


@pytest.mark.parametrize("thread", [True, False])
def test_gevent_works_unless_it_replaces_threads(tmp_path, thread):
    script = (
        f"from gevent import monkey; monkey.patch_all(thread={thread})\n"
        "import kungfu as kf, numpy as np; print(kf.all_reduce(np.ones(1)))"
    )
    meeting = {"KUNGFU_RENDEZVOUS": f"tcp://127.0.0.1:{free_port()}"}
    places = [identity(rank, [0, 0], tmp_path) | meeting for rank in range(1 if thread else 2)]
    command, pipes = [sys.executable, "-P", "-c", script], {"stdout": PIPE, "stderr": STDOUT}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(running(command, env=job_environment(place), text=True, **pipes))
            for place in places
        ]
        outputs = [rank.communicate(timeout=60)[0] for rank in ranks]
    if thread:
        assert "KungFuError: KungFu needs real threads, which gevent" in outputs[0]
    else:
        assert outputs == ["[2.]\n"] * 2
