"""Elastic jobs under one launcher: kungfu-ctl, failures, SIGTERM, discovery and ssh."""

import os
import signal

import psutil
import pytest

from kungfu.cli import ctl


def test_resize_lose_wait_and_leave(launcher, monkeypatch, capfd):
    def control(line, status=0):
        assert ctl.main(line.split()) == status
        return "".join(capfd.readouterr())

    scope = {"KUNGFU_CTL_SCOPE": str(launcher.folder)}
    monkeypatch.setenv("KUNGFU_CTL_SCOPE", str(launcher.folder))
    assert "you run no elastic job" in control("resize 2", 1)
    job = launcher.train("-np 2 -min-np 2 -max-np 3", env=scope)
    first = job.entered(0, [0, 1])
    assert "started for 2 to 3" in control("resize 4", 1)
    assert "The job has 3 workers." in control("resize 3 -wait 60")
    assert job.entered(2, [0, 1, 2])["step"] == job.entered(0, [0, 1, 2])["step"] > 0
    control(f"-pid {job.process.pid} resize 2")
    job.entered(0, [0, 1])

    os.kill(first["pid"], signal.SIGKILL)
    job.wait_for("rank 0 (worker 0 on 127.0.0.1) was ")
    job.wait_for("for more workers: the job has 1 worker and needs 2")
    control("resize 2")
    joiner = job.entered(3, [1, 3])
    assert joiner["step"] > 0
    assert joiner["environ"]["CUDA_VISIBLE_DEVICES"] != "1", "worker 1 has that GPU"

    job.process.terminate()
    job.wait(143)
    ends = {end["id"]: (end["final_rank"], end["undone"]) for end in job.reports("final_rank")}
    assert ends == dict.fromkeys([1, 2, 3], (-1, 0))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "no command"),
        ("resise 2", "Did you mean resize?"),
        ("resize", "write: kungfu-ctl resize N"),
        ("resize two", "'two' is not a number"),
        ("resize 2 -pid 1 -rendezvous unix://x", "Give one of them"),
    ],
)
def test_bad_ctl_command_lines(line, message, capfd):
    assert ctl.main(line.split()) == 2
    assert message in capfd.readouterr().err


def test_a_failing_host_cools_down_and_the_job_ends_with_the_workers_status(launcher):
    flags = "-q -max-np 1 -max-restarts 3 -replace --blacklist-cooldown-range 1 1.5"
    job = launcher.start(flags, ["sh", "-c", "date +%s.%N; sleep 0.25; exit 7"]).wait(7)
    starts = [float(line) for line in job.lines]
    assert len(starts) == 4 and starts[3] - starts[2] > 1.25
    assert "127.0.0.1 has failed 3 times: no new workers for 1 s" in job.err
    assert "has failed 4 times: no new workers for 1.5 s" in job.err
    assert "exited with status 7, and no worker that holds the state is left" in job.err


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("-min-np 2 -elastic-timeout 0.1", 1, "the job has 1 worker and needs 2, after waiting"),
        ("-min-np 1 -reset-limit 0", 5, "No recovery: -reset-limit is 0"),
    ],
)
@pytest.mark.slow
def test_giving_up(launcher, flags, status, message):
    program = ["sh", "-c", '[ "$RANK" = 0 ] && exit 5; exec sleep 100']
    assert message in launcher.start("-q -np 2", flags, program).wait(status).err


def test_what_cannot_start(launcher):
    assert "cannot find the program" in launcher.start("-q -min-np 1 no-such-thing").wait(127).err
    job = launcher.start("-q -host-discovery-script ./absent.sh true").wait(1)
    assert "the host discovery script exited with status 127" in job.err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_nothing_survives_workers_that_never_commit(launcher, number):
    family = launcher.family.replace("signal.SIG_IGN", "signal.SIG_DFL")
    job = launcher.start("-q -min-np 1 -leave-timeout 0.2", script=family).record_family(1)
    job.process.send_signal(number)
    if number == signal.SIGTERM:
        assert "had not left 0.2s after SIGTERM" in job.wait(1).err
        assert not job.survivors()
    launcher.wait_until(lambda: not job.survivors())


def test_the_job_follows_a_discovery_script(launcher):
    def list_hosts(text):
        (launcher.folder / "next").write_text(text)
        (launcher.folder / "next").replace(launcher.folder / "hosts")

    list_hosts("")
    flags = "--num-proc 1 --min-num-proc 1 --max-num-proc 2 -discovery-interval 0.2"
    job = launcher.train(flags, ["--host-discovery-script", "cat hosts"])
    job.wait_for("lists no host")
    list_hosts("127.0.0.2:1\n")
    job.entered(0, [0])
    list_hosts("127.0.0.2:one\n")
    job.wait_for("The job keeps its hosts")

    # Even a list with no host in common hands the state on.
    list_hosts("")
    job.wait_for("lists no host", 2)
    list_hosts("127.0.0.3\r\n")
    heir = job.entered(1, [1])
    assert heir["step"] > 0 and heir["environ"]["KUNGFU_SELF_SPEC"] == "127.0.0.3:0"

    list_hosts("127.0.0.3\n127.0.0.2:4\n")
    os.kill(job.entered(2, [1, 2])["pid"], signal.SIGKILL)
    job.entered(3, [1, 3])
    launcher.finish_training(job)
    ends = {end["id"]: (end["final_rank"], end["undone"]) for end in job.reports("final_rank")}
    assert ends == {0: (-1, 0), 1: (0, 0), 3: (1, 0)}


def test_a_discovered_host_that_cannot_be_reached_is_tried_again(launcher):
    script = ["-host-discovery-script", "echo 127.0.0.1; echo gone"]
    program = ["sh", "-c", "echo size $WORLD_SIZE; until [ -e stop ]; do sleep 0.1; done"]
    job = launcher.start("-q -rsh false", script, program, env=launcher.mock_names({}))
    job.wait_for("cannot start on gone", 2)
    launcher.finish_training(job)
    assert job.lines == ["size 1"]


def test_an_ssh_host_is_lost_comes_back_and_is_preempted(launcher, sshd):
    flags = "-np 2 -min-np 1 -replace -H 127.0.0.1,pet-name"
    job = launcher.train(flags, sshd.flags, env=launcher.mock_names({}))
    remote = job.entered(1, [0, 1])
    assert "SSH_CONNECTION" in remote["environ"]
    os.kill(remote["parent"], signal.SIGKILL)
    job.wait_for("Trying pet-name in 1s")

    def newcomer():
        return next((report for report in job.reports("members") if report["id"] > 1), None)

    second = launcher.wait_until(newcomer)
    assert second["members"] == [0, second["id"]] and second["step"] > 0
    job.entered(0, second["members"])
    agent = psutil.Process(second["parent"])
    agent.terminate()
    assert job.entered(0, [0])["undone"] == 0
    agent.wait(30)
    launcher.finish_training(job)
    assert [end["final_rank"] for end in job.reports("final_rank")] == [-1, 0]
