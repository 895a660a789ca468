"""Each limit of the launcher gives a prompt error that names it."""

import os
import resource

import pytest

JOIN = """
    import os, time
    from kungfu.cluster import open_store
    url, job_id = os.environ["KUNGFU_RENDEZVOUS"], os.environ["KUNGFU_JOB_ID"]
    held = [open_store(url, job_id=job_id, timeout=100) for _ in range(25)]
    time.sleep(100)
"""
HOSTS = ",".join(f"127.0.0.{number}" for number in range(1, 21))


def capped(**limits):
    def set_limits():
        for name, value in {"AS": 4 << 30, "CPU": 30, **limits}.items():
            pair = value if isinstance(value, tuple) else (value, value)
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), pair)

    return {"preexec_fn": set_limits}


@pytest.mark.parametrize(
    ("words", "limits", "message"),
    [
        ("-np 40", {"NOFILE": 64}, "on 127.0.0.1: out of file descriptors (ulimit -n is 64)"),
        (f"-np 20 -H {HOSTS}", {"NOFILE": 24}, "out of file descriptors (ulimit -n is 24)"),
        ("-np 1", {"AS": 70 << 20}, "ulimit -v is 71680, and the launcher alone needs"),
    ],
    ids=["workers", "hosts", "memory"],
)
def test_a_limit_of_the_system(launcher, words, limits, message):
    job = launcher.start("-q", words, "sleep 100", **capped(**limits)).wait(1)
    assert message in job.err and job.err.count("\n") == 1


def test_more_connections_than_the_store_can_take(launcher):
    job = launcher.start("-q -np 2", script=JOIN, **capped(NOFILE=50)).wait(1)
    assert "[E] the launcher is out of file descriptors (ulimit -n is 50)" in job.err


def test_only_workers_keep_the_soft_limit(launcher):
    hosts = "-q -np 6 -H 127.0.0.[1-6]"
    job = launcher.start(hosts, ["sh", "-c", "ulimit -n"], **capped(NOFILE=(20, 200))).wait()
    assert job.lines == ["20"] * 6


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a user who runs nothing else")
@pytest.mark.parametrize("processes", [2, 20], ids=["launcher", "workers"])
def test_too_few_processes(launcher, processes):
    # The limit counts a real user's processes. Only the right to read root's files is kept.
    user = ["setpriv", f"--reuid={2**30 + os.getpid()}"]
    user += [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
    job = launcher.start("-q -np 30 sleep 100", enter=user, **capped(NPROC=processes)).wait(1)
    assert f"out of processes and threads (ulimit -u is {processes}," in job.err
    assert "Traceback" not in job.err
