"""One launcher on each host, with -self or -nic."""

import signal

import pytest

from kungfu.transport.secret import default_secret
from support.services import etcd_server, redis_server
from support.sshd import two_machines

HOSTS = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
EXCHANGE = """
    import os
    from kungfu.cluster.environment import Settings, discover_job
    from kungfu.cluster.rendezvous import Rendezvous
    job = discover_job(os.environ)
    rendezvous = Rendezvous(job, Settings())
    print(job.rank, job.secret.decode(), *rendezvous.exchange(f"{job.host}:1"))
    rendezvous.close()
"""
SLEEP = ["sh", "-c", "echo up; exec sleep 100"]


def met(rank, first=HOSTS[0], second=HOSTS[1]):
    return [f"{rank} {default_secret().decode()} {first}:1 {second}:1"]


@pytest.fixture
def start(launcher, port):
    def start(index, *words, hosts=3, **options):
        flags = f"-q -np {hosts} -H {','.join(HOSTS)} -port {port} -self {HOSTS[index]}"
        return launcher.start(flags, *words, **options)

    return start


@pytest.mark.slow
def test_late_hosts_are_named_and_then_the_job_runs(launcher, start, port):
    (launcher.folder / "secret").write_text("sesame\r\n")
    first = start(0, script=EXCHANGE, env={"KUNGFU_JOB_SECRET": "sesame"})
    second = start(1, "-secret-file secret", script=EXCHANGE)
    leaderless = launcher.start(f"-np 2 -H 127.0.0.4,127.0.0.5 -port {port} -self 127.0.0.5 true")
    for job in (first, second):
        job.wait_for("[W] still waiting for 127.0.0.3 after 10s. Run this command there too")
    leaderless.wait_for("still waiting for 127.0.0.4 (")
    assert f"127.0.0.4:{port}: Connection refused" in leaderless.err
    third = start(2, "-secret-file secret", script=EXCHANGE)
    for rank, job in enumerate((first, second, third)):
        assert job.wait().lines == [f"{rank} sesame 127.0.0.1:1 127.0.0.2:1 127.0.0.3:1"]


def test_giving_up_lists_the_missing_hosts(start):
    job = start(0, "-start-timeout 500ms true").wait(1)
    assert "gave up after 0.5s (-start-timeout) waiting for 127.0.0.2, 127.0.0.3" in job.err


def test_a_host_with_no_rank_has_nothing_to_do(start):
    assert "leaves no worker for this host" in start(2, "false", hosts=2).wait(0).err


def test_a_failure_reaches_running_and_finished_hosts(start):
    program = """case $RANK in
        0) touch finished;;
        1) sleep 100;;
        2) until [ -e finished ]; do sleep 0.1; done; exit 9;;
    esac"""
    for job in [start(index, ["sh", "-c", program]) for index in range(3)]:
        assert job.wait(9).err == "[E] rank 2 on 127.0.0.3 exited with status 9\n"


@pytest.mark.parametrize("victim", [0, 1], ids=["first", "other"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_losing_a_launcher_ends_the_job_on_all(start, victim, number):
    jobs = [start(index, SLEEP, env={"KUNGFU_LINK_TIMEOUT": "3s"}) for index in range(3)]
    for job in jobs:
        job.wait_for("] up")
    jobs.pop(victim).process.send_signal(number)
    name = HOSTS[victim]
    killed, stopped = f"lost the launcher on {name}", f"{name}: the launcher was stopped by SIGTERM"
    for job in jobs:
        assert (killed if number == signal.SIGKILL else stopped) in job.wait(1).err


@pytest.mark.slow
def test_a_launcher_that_stalls_for_less_than_the_link_timeout_is_not_lost(launcher, start):
    program = ["sh", "-c", "echo up; until [ -e finish ]; do sleep 0.1; done"]
    first, second = start(0, program, hosts=2), start(1, "-log-level debug", program, hosts=2)
    second.wait_for("stdout] up")
    first.process.send_signal(signal.SIGSTOP)
    second.wait_for("does not answer")
    first.process.send_signal(signal.SIGCONT)
    (launcher.folder / "finish").touch()
    assert first.wait().err == second.wait().err == ""


def test_a_wrong_launcher_is_refused_and_harms_nobody(launcher, start):
    program = ["sh", "-c", "echo up; until [ -e finish ]; do sleep 0.1; done"]
    first = start(0, program, hosts=2)
    assert "runs another job" in start(1, program, hosts=3).wait(1).err
    second = start(1, program, hosts=2).wait_for("] up")
    stranger = start(1, program, hosts=2, env={"KUNGFU_JOB_SECRET": "other"})
    assert "another job secret" in stranger.wait(1).err
    twins = start(0, program, hosts=2), start(1, program, hosts=2)
    assert "-port" in twins[0].wait(1).err
    assert "another launcher already runs 127.0.0.2's part" in twins[1].wait(1).err
    (launcher.folder / "finish").touch()
    assert first.wait().err == second.wait().err == ""


@pytest.mark.slow
def test_a_shared_store_keeps_live_jobs_apart_and_ignores_dead_ones(launcher, start):
    store = f"-rendezvous file://{launcher.folder}/store -job-id"
    dead = [start(index, store, "one", SLEEP, hosts=2) for index in range(2)]
    dead[1].wait_for("] up")
    twin = launcher.start(store, "one true")
    other = launcher.start("-q -np 2", store, "two", script=EXCHANGE)
    assert "a job with this id is already running" in twin.wait(1).err
    assert len(other.wait().lines) == 2
    for job in dead:
        job.process.kill()
    again = [start(index, store, "one", script=EXCHANGE, hosts=2) for index in (1, 0)]
    assert [job.wait().lines for job in again] == [met(r) for r in (1, 0)]


@pytest.mark.parametrize("kind", ["redis", "etcd"])
def test_meeting_in_a_server(launcher, start, kind):
    folder = launcher.folder
    redis = kind == "redis"
    with redis_server(folder, "--requirepass", "hunter2") if redis else etcd_server(folder) as url:
        store = "-q=false -job-id one -rendezvous " + url.replace("redis://", "redis://:hunter2@")
        jobs = [start(index, store, script=EXCHANGE, hosts=2) for index in range(2)]
        for rank, job in enumerate(jobs):
            assert job.wait().lines == met(rank)
            assert f"-rendezvous {kind}://" in job.out and "hunter2" not in job.out + job.err


def test_a_tcp_store_is_served_by_the_host_that_it_names(start, port):
    store = f"-rendezvous tcp://127.0.0.2:{port}"
    jobs = [start(index, store, script=EXCHANGE, hosts=2) for index in range(2)]
    assert [job.wait().lines for job in jobs] == [met(r) for r in (0, 1)]


def test_nic_with_names_that_each_machine_resolves_to_its_own_loopback(launcher):
    with two_machines() as (near, far):
        names = {"near": [near.address], "far": [far.address]}
        jobs = [
            launcher.start(
                "-q -np 2 -H near,far -nic wire",
                script=EXCHANGE,
                enter=machine.enter,
                env=launcher.mock_names({**names, name: ["127.0.1.1"]}, hostname=name),
            )
            for name, machine in (("near", near), ("far", far))
        ]
        for rank, job in enumerate(jobs):
            assert job.wait().lines == met(rank, near.address, far.address)
