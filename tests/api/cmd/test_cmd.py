"""kungfu.cmd and kungfu.info."""

import os
import select
import signal
import subprocess
import sys
from importlib import metadata

import psutil
import pytest

import kungfu as kf
from kungfu import cmd
from kungfu.native.system_calls import pidfd_open
from support import jobs


def python(*arguments):
    command = [sys.executable, "-P", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def test_the_module_and_run_are_kungfu_run():
    job = ["-q", "-np", "2", "sh", "-c"]
    assert python("-m", "kungfu.cmd", *job, "exit 7").returncode == 7
    script = "import kungfu.cmd; kungfu.cmd.run(); print('returned')"
    done = python("-c", script, *job, "echo $KUNGFU_RANK/$KUNGFU_SIZE")
    assert done.returncode == 0
    assert sorted(line.split()[-1] for line in done.stdout.splitlines()) == [
        "0/2",
        "1/2",
        "returned",
    ]


def fork_jobs():
    import numpy as np

    def add(rank):
        total = int(kf.all_reduce(np.array([rank + 1]))[0])
        jobs.report("sum", place=[rank, kf.rank(), kf.size(), kf.local_rank()], total=total)

    def fail(rank):
        if rank == 2:
            raise ValueError("on purpose")
        kf.barrier() if rank == 0 else signal.pause()

    def die(rank):
        os.kill(os.getpid(), signal.SIGKILL) if rank == 1 else kf.barrier()

    assert kf.size() == 1
    with pytest.raises(kf.KungFuError, match=r"after kf\.shutdown"):
        cmd.launch_multiprocess(add, 3)
    kf.shutdown()
    cmd.launch_multiprocess(add, 3)
    with pytest.raises(kf.KungFuError, match="rank 2 exited with status 1"):
        cmd.launch_multiprocess(fail, 3)
    with pytest.raises(kf.KungFuError, match="rank 1 was killed by signal 9"):
        cmd.launch_multiprocess(die, 2)
    assert psutil.Process().children() == []
    cmd.launch_multiprocess(lambda _: (jobs.report("idle", pid=os.getpid()), signal.pause()), 1)


def test_launch_multiprocess_forms_a_job_names_a_failure_and_leaves_nobody():
    with jobs.ranks(fork_jobs, [0]) as [parent]:
        child = pidfd_open(parent.await_report("idle")["pid"])
        sums = sorted((each["place"], each["total"]) for each in parent.reports("sum"))
        assert sums == [([rank, rank, 3, rank], 6) for rank in range(3)]
        assert "ValueError: on purpose" in parent.output
        parent.process.kill()
        assert select.select([child], [], [], 30)[0]
        os.close(child)


def test_launch_multiprocess_refuses_bad_arguments():
    with pytest.raises(ValueError, match="np is 0"):
        cmd.launch_multiprocess(print, 0)
    with pytest.raises(TypeError, match="function of the rank"):
        cmd.launch_multiprocess(2, print)


def test_the_monitor_calls_send_kungfus_events(monkeypatch):
    events = []
    monkeypatch.setattr(cmd, "report_progress", events.append)
    cmd.monitor_batch_begin()
    cmd.monitor_batch_end()
    cmd.monitor_epoch_end()
    cmd.monitor_train_end()
    assert events == ["begin", "end", "epoch", "trainend"]


def test_info_prints_the_versions():
    facts = dict(line.split(": ", 1) for line in python("-m", "kungfu.info").stdout.splitlines())
    assert facts["KungFu"] == metadata.version("kungfu-collective")
    assert facts["PyTorch"] == metadata.version("torch")
    assert facts["CUDA"] and facts["NCCL"] and facts["TensorFlow"]
