"""Ranks that freeze, and whole jobs that are suspended."""

import contextlib
import signal
import time

import psutil
import pytest

SCRIPT = """
    import os, signal, sys, time, kungfu as kf
    kf.barrier()
    if kf.rank() == 1:
        time.sleep(100) if "sleeps" in sys.argv else os.kill(os.getpid(), signal.SIGSTOP)
    while kf.rank() == 2 and not os.path.exists("finish"):
        time.sleep(0.05)
    if "call" in sys.argv:
        kf.barrier(timeout=0.5)
    if "message" in sys.argv:
        kf.recv(1, timeout=0.5)
    if "raises" in sys.argv:
        raise ValueError
"""


def test_a_frozen_rank_is_named_and_a_working_one_is_left_to_work(launcher):
    wrapped = ["sh", "-c", '"$@"; exit', "sh", *launcher.script(SCRIPT)]
    job = launcher.start("-q -np 3", wrapped, env={"KUNGFU_STALL_WARNING": "1.5s"})
    job.wait_for("[W] rank 1 on 127.0.0.1 has been stopped by a signal for 1.5s")
    job.wait_for("[I] 1.5s after a worker finished, the job waits for rank 2 (between calls)")
    (warning,) = [line for line in job.err.splitlines() if "has been stopped" in line]
    psutil.Process(int(warning.split()[-1])).resume()
    (launcher.folder / "finish").touch()
    job.wait()


@pytest.mark.parametrize(
    ("words", "blame"),
    [
        ("message", "rank 1 on 127.0.0.1 was stopped by a signal, so rank 0 exited with status 1"),
        ("call sleeps", "rank 1 on 127.0.0.1 was lost, so rank 0 exited with status 1"),
        ("raises", "rank 0 on 127.0.0.1 exited with status 1"),
    ],
    ids=["stopped", "deadlocked", "unrelated"],
)
@pytest.mark.slow
def test_the_blame_for_a_timeout(launcher, words, blame):
    job = launcher.start("-q -np 2", launcher.script(SCRIPT), words).wait(1)
    assert job.err.endswith(f"[E] {blame}\n")


@pytest.mark.slow
def test_jobs_outlive_a_suspension_of_every_process(launcher, sshd, port):
    fixed = """
        import os, time, numpy as np, kungfu as kf
        kf.barrier()
        print("members")
        while not kf.all_reduce(np.array([os.path.exists("stop")], np.int32))[0]:
            time.sleep(0.03)
    """
    env = launcher.mock_names({}) | {"KUNGFU_LINK_TIMEOUT": "2s"}
    ssh = ["-q -np 2 -H 127.0.0.1,pet-name", sshd.flags]
    apart = f"-q -np 2 -H 127.0.0.1,127.0.0.2 -port {port} -self"
    jobs = [
        launcher.start(*ssh, script=fixed, env=env).wait_for("members", 2),
        launcher.train(*ssh, "-min-np 1", env=env).wait_for("members", 2),
        *(launcher.start(apart, f"127.0.0.{n}", script=fixed, env=env) for n in (1, 2)),
    ]
    everyone = [psutil.Process(job.wait_for("members").process.pid) for job in jobs]
    everyone += [p for top in (*everyone, psutil.Process(sshd.pid)) for p in top.children(True)]
    for number, pause in ((signal.SIGSTOP, 7), (signal.SIGCONT, 1)):
        for process in reversed(everyone):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        time.sleep(pause)
    launcher.finish_training(*jobs)
    assert [job.err for job in jobs] == [""] * 4
    assert [report["members"] for report in jobs[1].reports("members")] == [[0, 1]] * 2
