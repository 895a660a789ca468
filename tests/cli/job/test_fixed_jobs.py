"""Where a job of fixed size differs from an elastic one."""

import signal
import sys
import time

import psutil
import pytest

from kungfu.cluster.membership import RecordStore
from kungfu.cluster.stores import open_store
from support.services import redis_server

UNTIL_FINISH = "echo up; until [ -e finish ]; do sleep 0.05; done"
SHOW = "import json, os; print(json.dumps(dict(os.environ)))"

# A remote shell that answers as an agent would, and only pretends to run the workers.
MOCK_AGENT = f"""#!{sys.executable}
import os, sys
from kungfu.cli.agent import GREETING
from kungfu.cli.agent import FrameDecoder
from kungfu.cli.agent import encode

def send(kind, **fields):
    sys.stdout.buffer.write(encode(kind, **fields))

sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
sys.stdout.buffer.write(GREETING)
send("hello", interfaces={{}}, environment={{}}, cpus=[0], cpu_quota=None)
decoder = FrameDecoder()
while sys.stdout.buffer.flush() or (data := sys.stdin.buffer.read1(1 << 20)):
    for command in decoder.feed(data):
        if command["kind"] == "prepare":
            send("ready", address=command["addresses"][0], free_port=1, relay_port=0)
        elif command["kind"] == "ping":
            send("pong")
        elif command["kind"] == "stop":
            sys.exit()
        elif command["kind"] == "start":
            fails = command["environment"]["RANK"] == command["arguments"][1]
            send("exit", worker=command["worker"], status=3 * fails)
"""


@pytest.mark.parametrize(("failing_rank", "status"), [(-1, 0), (8191, 3)])
@pytest.mark.slow
def test_8192_ranks(launcher, failing_rank, status):
    (shell := launcher.folder / "mock-agent").write_text(MOCK_AGENT)
    shell.chmod(0o755)
    hosts = ",".join(f"127.0.0.{n}:4096" for n in (100, 101))
    flags = f"-q -np 8192 -H {hosts} -rsh {shell} program {failing_rank}"
    job = launcher.start(flags, command="kungfu-rrun").wait(status)
    assert job.err == "[E] rank 8191 on 127.0.0.101 exited with status 3\n" * bool(status)


def test_only_a_fixed_job_has_torchs_variables_and_only_an_elastic_one_worker_ids(launcher, port):
    names = launcher.mock_names({"one": ["127.0.0.2"], "two": ["127.0.0.3"]})
    flags = f"-q -np 3 -H one:2,two:2 -port {port} -self"
    jobs = [launcher.start(flags, host, script=SHOW, env=names) for host in ("one", "two")]
    elastic = launcher.start("-q -min-np 1", script=SHOW).wait().objects[0]
    assert elastic["KUNGFU_WORKER_ID"] and not {"MASTER_ADDR", "MASTER_PORT"} & elastic.keys()
    workers = [worker for job in jobs for worker in job.wait().objects]
    assert sorted(worker["RANK"] for worker in workers) == ["0", "1", "2"]
    for name, value in {
        "MASTER_ADDR": "127.0.0.2",
        "MASTER_PORT": workers[0]["MASTER_PORT"],
        "KUNGFU_INIT_PEERS": "127.0.0.2:0,127.0.0.2:0,127.0.0.3:0",
        "KUNGFU_INIT_RUNNERS": f"127.0.0.2:{port},127.0.0.3:{port}",
        "KUNGFU_WORKER_ID": "",
        "KUNGFU_MONITORED_RUN": "",
    }.items():
        assert {worker[name] for worker in workers} == {value}, name
    assert [job.err for job in jobs] == ["", ""] and "[I]" not in jobs[0].out


def test_a_lone_launcher_needs_its_store_only_to_start(launcher):
    with redis_server(launcher.folder) as url:
        jobs = {
            status: launcher.start(
                f"-q -np 2 -rendezvous {url}",
                ["sh", "-c", f"{UNTIL_FINISH}; exit $((RANK * {status}))"],
                env={"KUNGFU_LINK_TIMEOUT": "0.5s"},
            )
            for status in (0, 4)
        }
        for job in jobs.values():
            job.wait_for("] up", 2)
    time.sleep(1.5)
    (launcher.folder / "finish").touch()
    assert jobs[0].wait().err == ""
    assert jobs[4].wait(4).err == "[E] rank 1 on 127.0.0.1 exited with status 4\n"


def test_a_lone_launcher_may_be_frozen_for_any_time(launcher):
    job = launcher.start("-q", ["sh", "-c", UNTIL_FINISH], env={"KUNGFU_LINK_TIMEOUT": "0.2s"})
    job.wait_for("] up").process.send_signal(signal.SIGSTOP)
    time.sleep(1)
    job.process.send_signal(signal.SIGCONT)
    (launcher.folder / "finish").touch()
    assert job.wait().err == ""


def test_what_a_finished_rank_started_runs_until_the_job_ends(launcher):
    program = f'[ "$RANK" = 1 ] && {{ (sleep 1; touch finish) & exit; }}; {UNTIL_FINISH}'
    launcher.start("-q -np 2 -timeout 30s", ["sh", "-c", program]).wait()


def test_a_restart_leaves_nothing_of_the_last_start_running(launcher):
    program = f"[ -e pid ] || {{ setsid sleep 100 & echo $! >pid; exit 1; }}; {UNTIL_FINISH}"
    job = launcher.start("-q -auto-recover 10s", ["sh", "-c", program]).wait_for("] up")
    assert not psutil.pid_exists(int((launcher.folder / "pid").read_text()))
    (launcher.folder / "finish").touch()
    job.wait()


@pytest.mark.parametrize("store", ["-port {port}", "-rendezvous file://{folder} -job-id a"])
def test_ranks_meet_again_after_a_restart(launcher, port, store):
    script = """
        import os, sys, numpy as np, kungfu as kf
        kf.barrier()
        if kf.rank() == 1 and "--restart" not in sys.argv:
            os.kill(os.getpid(), 9)
        print(kf.all_reduce(np.ones(1))[0], os.environ["KUNGFU_INIT_CLUSTER_VERSION"])
    """
    flags = "-np 2 -H 127.0.0.1,127.0.0.2 -auto-recover 60s "
    flags += store.format(port=port, folder=launcher.folder)
    for job in [launcher.start(flags, f"-self 127.0.0.{n}", script=script) for n in (1, 2)]:
        assert job.wait().lines == ["2.0 0"] and job.err.count("Restarting the job") == 1


@pytest.mark.slow
@pytest.mark.parametrize("victim", [1, 2], ids=["first", "other"])
def test_a_launcher_that_dies_before_the_start_can_be_run_again(launcher, victim):
    url = f"file://{launcher.folder}/store"

    def start(host):
        flags = f"-q -np 3 -H 127.0.0.1,127.0.0.2,127.0.0.3 -rendezvous {url} -job-id a"
        return launcher.start(flags, f"-self 127.0.0.{host} true")

    with open_store(url, job_id="a", timeout=5) as store:

        def both_launchers():
            record = RecordStore(store).read()
            return record and len(record.launchers) == 2 and set(record.launchers)

        jobs = {host: start(host) for host in (1, 2)}
        before = launcher.wait_until(both_launchers)
        jobs[victim].process.kill()
        jobs[victim] = start(victim)
        launcher.wait_until(lambda: (now := both_launchers()) and now != before)
    for job in (start(3), *jobs.values()):
        assert job.wait().err == ""


def test_a_job_id_can_be_used_again_at_once_but_not_resized(launcher):
    place = f"-rendezvous file://{launcher.folder}/store -job-id a"
    launcher.start(place, "false").wait(1)
    job = launcher.start(place, ["sh", "-c", UNTIL_FINISH]).wait_for("] up")
    resize = launcher.start("resize 1", place, command="kungfu-ctl")
    elastic = launcher.start(place, "-min-np 1 true")
    assert "no elastic job runs in that store" in resize.wait(1).err
    assert "a job with this id is already running" in elastic.wait(1).err
    (launcher.folder / "finish").touch()
    assert job.wait().err == ""


@pytest.mark.slow
def test_a_silent_launcher_is_lost_in_a_shared_store(launcher):
    flags = f"-q -np 3 -H 127.0.0.1,127.0.0.2,127.0.0.3 -rendezvous file://{launcher.folder}/store"
    first, *others = [
        launcher.start(
            flags,
            f"-job-id a -self 127.0.0.{host}",
            ["sh", "-c", UNTIL_FINISH],
            env={"KUNGFU_LINK_TIMEOUT": "3s"},
        )
        for host in (1, 2, 3)
    ]
    first.wait_for("] up").process.kill()
    for job in others:
        assert "lost the launcher on 127.0.0.1: it was killed, or is cut off" in job.wait(1).err


@pytest.mark.slow
def test_a_host_may_start_the_next_job_while_the_last_ones_store_is_still_up(launcher, port):
    def start(host, program):
        flags = f"-q -np 2 -H 127.0.0.1,127.0.0.2 -port {port} -self 127.0.0.{host}"
        return launcher.start(flags, ["sh", "-c", program])

    slow_to_stop = start(1, "trap '' TERM; sleep 100 &")
    start(2, "true").wait()
    early = start(2, "echo second")
    slow_to_stop.wait()
    assert start(1, "echo second").wait().lines == early.wait().lines == ["second"]
