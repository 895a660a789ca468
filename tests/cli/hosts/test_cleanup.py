"""Nothing survives a job, however it ends."""

import contextlib
import os
import signal
import socket

import psutil
import pytest

HOSTS = "-np 2 -H 127.0.0.1,127.0.0.2"
GRACE = "-grace-period 300ms"


@pytest.mark.parametrize("remote", [False, True], ids=["local", "ssh"])
@pytest.mark.slow
def test_signals_to_the_launcher(launcher, request, remote):
    flags = (
        ["-np 2 -H 127.0.0.1,127.0.0.2:1:pet-name", request.getfixturevalue("sshd").flags]
        if remote
        else [HOSTS]
    )
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)
    names = launcher.mock_names({})
    jobs = {n: launcher.start(*flags, GRACE, script=launcher.family, env=names) for n in numbers}
    ports = []
    for number, job in jobs.items():
        job.record_family(2)
        ports += [int(line.rpartition(":")[2]) for line in job.lines if line.startswith("store")]
        # To the whole group, as a terminal or `timeout` sends it.
        os.killpg(job.process.pid, number)
    for number, job in jobs.items():
        if number == signal.SIGKILL:
            job.wait(-number)
            launcher.wait_until(lambda job=job: not job.survivors(), 10)
        else:
            assert f"stopped by {number.name}" in job.wait(1).err
            assert job.survivors() == []
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.slow
def test_killing_either_half_of_the_agent(launcher):
    jobs = [launcher.start(HOSTS, GRACE, script=launcher.family) for _ in range(2)]
    for depth, job in enumerate(jobs):
        job.record_family(2)
        guard = psutil.Process(job.process.pid).children()[0]
        (guard.children()[0] if depth else guard).kill()
    for job in jobs:
        assert "[E] lost 127.0.0." in job.wait(1).err
        launcher.wait_until(lambda job=job: not job.survivors(), 10)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_interrupting_the_start(launcher, number):
    stuck = launcher.folder / "stuck-shell"
    stuck.write_text("#!/bin/sh\ntouch dialling\nexec sleep 100\n")
    stuck.chmod(0o755)
    job = launcher.start(
        f"-np 2 -H 127.0.0.1,127.0.0.2:1:far -rsh {stuck} touch started",
        env=launcher.mock_names({}),
    )
    launcher.wait_until((launcher.folder / "dialling").exists)
    job.family = psutil.Process(job.process.pid).children(recursive=True)
    assert len(job.family) >= 2
    job.process.send_signal(number)
    assert job.process.wait(30) != 0
    launcher.wait_until(lambda: not job.survivors(), 10)
    assert not (launcher.folder / "started").exists()


def test_interrupting_a_name_lookup(launcher):
    (launcher.folder / "sitecustomize.py").write_text(
        "import socket, time\n"
        "socket.getaddrinfo = lambda *_: (print('looking up', flush=True), time.sleep(1000))\n"
    )
    job = launcher.start("-H slow true", env={"PYTHONPATH": str(launcher.folder)})
    job.wait_for("looking up").process.send_signal(signal.SIGINT)
    assert job.wait(1).err == "[E] the launcher was stopped by SIGINT\n"


def test_a_successful_job_leaves_nothing_and_lets_a_pipe_finish(launcher):
    program = "setsid sleep 100 & echo $!; exec > >(tac); echo 1; echo 2"
    job = launcher.start("-q", ["bash", "-c", program]).wait()
    pid, *rest = [line.split()[1] for line in job.out.splitlines()]
    assert rest == ["2", "1"]
    assert not psutil.pid_exists(int(pid))


def test_workers_may_clean_up_and_get_user_signals(launcher):
    program = "trap 'echo save' USR1; trap 'echo bye; exit' TERM; echo up; sleep 100 & wait; wait"
    job = launcher.start("-q -np 2", ["sh", "-c", program], enter=["nohup"]).wait_for("] up", 2)
    job.process.send_signal(signal.SIGHUP)
    job.process.send_signal(signal.SIGUSR1)
    job.wait_for("] save", 2).process.terminate()
    assert job.wait(1).lines == ["bye", "bye", "save", "save", "up", "up"]
    assert "SIGTERM" in job.err


@pytest.mark.slow
def test_workers_have_time_to_save_after_sigterm(launcher, sshd, port):
    def start(*flags, seconds=4):
        save = f"trap '' TERM; echo saving; sleep {seconds}; echo saved; exit"
        # Twice, since the first sleep may get its signal before the shell does.
        program = ["sh", "-c", f'trap "{save}" TERM; echo up; sleep 100 & wait; sleep 100 & wait']
        return launcher.start("-q", *flags, program, env=launcher.mock_names({}))

    apart = [start(HOSTS, f"-port {port} -self 127.0.0.{n}") for n in (1, 2)]
    whole = start("-np 2 -H 127.0.0.1,pet-name -max-restarts 1", sshd.flags).wait_for("] up", 2)
    twice, elastic, brief = (start(flags, seconds=100) for flags in ("", "-min-np 1", GRACE))
    for job in (*apart, twice, elastic, brief):
        job.wait_for("] up")
    # As Slurm does it: every process, and the launcher last.
    for process in reversed(psutil.Process(whole.process.pid).children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    for job in (whole, apart[1], twice, elastic, brief):
        job.process.terminate()
    twice.wait_for("Another signal kills them at once").process.terminate()
    elastic.wait_for("got SIGTERM").process.terminate()
    for job, saved in {whole: 2, apart[0]: 1, apart[1]: 1, twice: 0, elastic: 0, brief: 0}.items():
        assert job.process.wait(25) == 1 and job.lines.count("saved") == saved, job.err
    assert "Restarting" not in whole.err


def test_ctrl_z_suspends_the_whole_job(launcher):
    job = launcher.start(GRACE, script=launcher.family).record_family(1)
    watched = [psutil.Process(job.process.pid), *job.family[:4]]

    def stopped():
        return {process.status() == psutil.STATUS_STOPPED for process in watched}

    job.process.send_signal(signal.SIGTSTP)
    launcher.wait_until(lambda: stopped() == {True})
    job.process.send_signal(signal.SIGCONT)
    launcher.wait_until(lambda: stopped() == {False})
    job.process.send_signal(signal.SIGTERM)
    assert job.wait(1).survivors() == []
