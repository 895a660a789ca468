"""kungfu-ctl status, and the last calls of a rank that fails."""

import json
import os
import re
import signal
import sys
from collections import defaultdict

import pytest

from support.namespaces import bridged_hosts
from support.services import redis_server

HOSTILE = 'loss\n\x1b[31m"\\'
# Rank 0 and 1 wait for rank 2, which holds the GIL. Rank 3 waits for a message.
STUCK = f"""
    import ctypes, os
    import numpy as np
    import kungfu as kf

    for _ in range(100):
        kf.all_reduce(np.ones(3))
    print("pid", kf.rank(), os.getpid())
    if kf.rank() == 2:
        ctypes.PyDLL(None).sleep(100)
    if kf.rank() == 3:
        kf.recv(0, name="work")
    later = kf.barrier_async(name={HOSTILE!r})
    kf.all_reduce(np.ones((2, 2), "float32"))
"""


def ask(launcher, *flags, status=0, **options):
    return launcher.start("status", *flags, command="kungfu-ctl", **options).wait(status)


def ranks_once(launcher, condition, *flags, **options):
    def answer():
        ranks = json.loads(ask(launcher, "-json", *flags, **options).out)["ranks"]
        return condition(ranks) and ranks

    return launcher.wait_until(answer)


def is_stuck(ranks):
    return [rank["open_calls"] for rank in ranks] == [2, 2, 0, 1]


def test_it_shows_who_waits_for_whom_although_ranks_are_frozen(launcher, sshd, tmp_path):
    scope = {"KUNGFU_CTL_SCOPE": str(tmp_path)}
    assert "you run no job on this machine" in ask(launcher, env=scope, status=1).err
    flags = "-np 4 -H 127.0.0.1:2,127.0.0.2:2:pet-name", sshd.flags
    job = launcher.start(*flags, script=STUCK, env=scope).wait_for("pid ", 4)
    pids = [int(line.split()[2]) for line in job.lines]
    ranks_once(launcher, is_stuck, env=scope)
    os.kill(pids[1], signal.SIGSTOP)
    ranks = ranks_once(launcher, lambda ranks: ranks[1]["is_stopped"], env=scope)

    def column(key):
        return [rank[key] for rank in ranks]

    assert (column("rank"), column("pid"), column("version")) == ([0, 1, 2, 3], pids, [0] * 4)
    assert column("host") == ["127.0.0.1"] * 2 + ["127.0.0.2"] * 2
    assert (column("calls"), column("behind")) == ([102, 102, 100, 100], [0, 0, 2, 2])
    assert column("state") == ["in a call", "in a call", "between calls", "in a call"]
    assert column("call")[2:] == ["all_reduce float64[3]", "recv 'work' from rank 0"]
    assert all(0 < seconds < 90 for seconds in column("seconds"))

    table = ask(launcher, env=scope).out
    *rows, behind, stopped = table.splitlines()
    assert len(rows) == 5 and "\x1b" not in table
    assert column("resumes") == column("bad_records") == [0] * 4 and "RESUMES" not in table
    assert rows[2].endswith('STOPPED in barrier "loss\\n\\x1b[31m"\\", and 1 more')
    assert behind == "Behind: rank 2, rank 3." and stopped.endswith(": rank 1.")
    resize = launcher.start("resize 2", command="kungfu-ctl", env=scope).wait(1)
    assert "you run no elastic job" in resize.err


@pytest.mark.slow
def test_separate_launchers_answer_through_the_store_and_a_silent_one_is_named(launcher):
    with redis_server(launcher.folder) as url:
        place = f"-rendezvous {url} -job-id stuck"
        flags = f"-np 4 -H 127.0.0.1:2,127.0.0.2:2 {place}"
        jobs = [launcher.start(flags, f"-self 127.0.0.{n}", script=STUCK) for n in (1, 2)]
        for job in jobs:
            job.wait_for("pid ", 2)
        ranks_once(launcher, is_stuck, place)
        jobs[1].process.send_signal(signal.SIGSTOP)
        assert "No answer from the host of: rank 2, rank 3." in ask(launcher, place).out


def test_ranks_of_another_launcher_are_found_on_this_machine(launcher, tmp_path):
    scope = {"KUNGFU_CTL_SCOPE": str(tmp_path)}
    shared = scope | {"KUNGFU_SIZE": "4", "KUNGFU_RENDEZVOUS": f"file://{tmp_path}/store"}
    shared["KUNGFU_JOB_ID"] = "job"
    program = launcher.script(STUCK)[1:]

    def start(rank):
        place = {"KUNGFU_RANK": str(rank), "KUNGFU_HOST": "127.0.0.1"}
        return launcher.start(program, command="python", env=shared | place)

    start(0)
    launcher.wait_until(
        lambda: launcher.start("status", command="kungfu-ctl", env=scope).process.wait(60) == 0
    )
    states = [rank["state"] for rank in ranks_once(launcher, bool, env=scope)]
    assert states == ["joining"] + ["not on this machine"] * 3
    for rank in (1, 2, 3):
        start(rank)
    assert [rank["behind"] for rank in ranks_once(launcher, is_stuck, env=scope)] == [0, 0, 2, 2]


def test_an_elastic_job_shows_its_present_ranks(launcher):
    job = launcher.train("-np 2 -min-np 1 -timeline trace.json")
    os.kill(job.entered(0, [0, 1])["pid"], signal.SIGKILL)
    pid = job.entered(1, [1])["pid"]
    (rank,) = ranks_once(launcher, lambda ranks: len(ranks) == 1, f"-pid {job.process.pid}")
    assert [rank[key] for key in ("rank", "worker", "pid", "version")] == [0, 1, pid, 1]
    launcher.finish_training(job)
    events = json.loads((launcher.folder / "trace.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events} == {0, 1}


SCRAPE = """
import sys, urllib.request as web
print(web.build_opener(web.ProxyHandler({})).open(sys.argv[1]).read().decode())
"""


@pytest.mark.slow
def test_link_faults_are_counted_through_memberships_here_and_in_the_metrics(launcher):
    with bridged_hosts(2) as (near, far):
        flags = f"-encrypt -np 3 -min-np 1 -H {near.address},{far.address}:2 -self"
        env = {"KUNGFU_JOB_SECRET": "test", "KUNGFU_CONFIG_ENABLE_MONITORING": "on"}
        jobs = [launcher.train(flags, h.address, env=env, enter=h.prefix) for h in (near, far)]
        pid, which = jobs[0].entered(0, [0, 1, 2])["pid"], f"-pid {jobs[0].process.pid}"

        def busy_link():
            """The one that the steps use. Damage on another may lie unread for good."""
            sizes = defaultdict(set)

            def grown_often():
                for link in near.connections():
                    if link.pid == pid and far.address in link.remote:
                        sizes[link].add(link.received)
                return [link for link in sizes if len(sizes[link]) > 8]

            return launcher.wait_until(grown_often)[0]

        def rank_0_once(condition):
            return ranks_once(launcher, lambda r: condition(r[0]), which, enter=near.prefix)[0]

        # No limit, since TCP may discard a packet as a duplicate. The resumed link has a new port.
        with near.damage(busy_link().incoming, offset=8, packets=None):
            before = rank_0_once(lambda rank: rank["bad_records"] and rank["resumes"])
        os.kill(jobs[1].entered(2, [0, 1, 2])["pid"], signal.SIGKILL)
        jobs[0].entered(0, [0, 1])
        assert near.reset(busy_link())
        after = rank_0_once(lambda rank: rank["resumes"] > before["resumes"])
        assert (after["version"], after["bad_records"]) == (1, 1)
        table = ask(launcher, which, enter=near.prefix).out.splitlines()
        shown = dict(zip(table[0].split(), table[1].split(), strict=False))
        metrics = near.run(sys.executable, "-c", SCRAPE, after["metrics"])
        for key in ("resumes", "bad_records"):
            assert shown[key.upper()] == str(after[key])
            assert f"kungfu_link_{key}_total {after[key]}.0" in metrics
        launcher.finish_training(*jobs)


@pytest.mark.parametrize("how", ["raise KeyError", "os._exit(3)", "os.kill(os.getpid(), 9)"])
def test_a_failing_rank_has_its_last_calls_printed_once(launcher, how):
    script = f"""
        import os
        import numpy as np
        import kungfu as kf

        for _ in range(5):
            kf.all_reduce(np.ones(3))
        kf.broadcast(np.ones(2, "int8"), name={HOSTILE!r})
        if kf.rank() == 1:
            {how}
        kf.barrier(name={HOSTILE!r})
    """
    job = launcher.start("-q -np 2", script=script)
    assert job.process.wait(90) != 0
    assert sorted(re.findall(r"he last calls of rank (\d)", job.err)) == ["0", "1"]
    assert job.err.count("all_reduce float64[3], 5 times") == 2
    assert job.err.count('broadcast "loss\\n\\x1b[31m"\\" int8[2]') == 2
    assert len(re.findall(r"barrier .*: failed after", job.err)) == 1
    assert "\x1b" not in job.err


def test_a_healthy_job_is_silent_and_the_library_logs_through_logging(launcher):
    script = """
        import logging, os, time
        import kungfu as kf

        if os.environ.get("CAPTURE"):
            logging.basicConfig(format="captured %(name)s %(levelname)s %(message)s")
        kf.init()
        time.sleep(kf.rank() * float(os.environ.get("CAPTURE", 0)))
        kf.barrier(name="a\\nb")
    """
    quiet = launcher.start("-q -np 2", script=script).wait()
    assert quiet.out + quiet.err == ""
    env = {"CAPTURE": "2", "KUNGFU_STALL_WARNING": "0.3s"}
    (line,) = launcher.start("-q -np 2", script=script, env=env).wait().err.splitlines()
    assert 'captured kungfu WARNING On rank 0, barrier "a\\nb" has waited' in line
