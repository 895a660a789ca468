"""Whole elastic jobs: each ends with the weights of a run that nothing disturbed."""

import json
import signal
import time
from contextlib import ExitStack

import pytest

from support.churn import churn
from support.elastic import elastic_job
from support.namespaces import bridged_hosts


def workers_of(reports):
    return [report["worker"] for report in reports]


@pytest.mark.slow
def test_repeated_resizing(tmp_path):
    def ask(*places):
        workers = [{"IPv4": f"127.0.0.{host}", "Port": port} for host, port in places]
        runners = [{"IPv4": f"127.0.0.{host}", "Port": 38080} for host in (1, 2)]
        (tmp_path / "next").write_text(json.dumps({"Runners": runners, "Workers": workers}))
        (tmp_path / "next").replace(tmp_path / "config")

    with elastic_job(tmp_path) as job:
        flags = "-min-np", 1, "-slots-per-host", 2
        job.launch(1, *flags, "-config-server", f"file://{tmp_path}/config")
        assert workers_of(job.training(1)) == [0]
        job.launch(2, *flags, "-init-version", -1)
        job.until(lambda: job.registry.read().slots == 4, "second host")
        # The newcomer is listed first, and still comes after the holder of the state.
        ask((2, 10000), (1, 10000))
        now = job.training(2)
        assert workers_of(now) == [0, 1]
        ask((2, 10000))
        now = job.training(1, now[0]["version"])
        assert workers_of(now) == [1]
        job.resize(4)
        job.resize(3)
        now = job.training(3, now[0]["version"])
        assert workers_of(now)[0] == 1

        # A host leaves, and comes back.
        job.resize(2)
        now = job.training(2, now[0]["version"])
        job.launchers[2].terminate()
        assert job.launchers[2].wait(60) == 0, job.output
        job.launch(2, *flags, "-init-version", -1)
        job.until(lambda: job.registry.read().slots == 4, "second host")
        job.resize(4)
        job.training(4, now[0]["version"])
        job.finish(1, 2)
        job.check_weights(4)

        left = job.reports("detached")
        assert {(report["rank"], report["local_rank"]) for report in left} == {(-1, -1)}
        assert not job.reports("outlived its barrier") and not job.reports("error")
        # Nothing was rolled back: each that left did so at the step where the others went on.
        assert {each["step"] for each in left} <= {each["step"] for each in job.reports("entered")}


@pytest.mark.slow
def test_a_frozen_rank_is_dropped_and_cannot_come_back(tmp_path):
    with elastic_job(tmp_path, env={"KUNGFU_TIMEOUT": "4s"}) as job:
        job.launch(1, "-np", 3, "-min-np", 1)
        job.training(3)
        job.signal(0, signal.SIGSTOP)
        assert workers_of(job.training(2)) == [1, 2]
        job.signal(0, signal.SIGCONT)
        job.finish(1)
        job.check_weights(2)
        assert "rank 0 (worker 0 on 127.0.0.1) was dropped" in job.output


def test_below_the_minimum_it_saves_waits_and_goes_on(tmp_path):
    with elastic_job(tmp_path, "train", True) as job:
        job.launch(1, "-np", 2, "-min-np", 2)
        job.training(2)
        job.signal(0)
        job.until(lambda: "the job has 1 worker and needs 2" in job.output, "word of waiting")
        job.until(lambda: list(tmp_path.glob("checkpoints/*.kungfu")), "checkpoint")
        job.resize(2)
        assert workers_of(job.training(2, after=0)) == [1, 2]
        job.finish(1)
        job.check_weights(2)
        assert {report["size"] for report in job.reports("entered")} == {2}


def test_it_saves_when_a_loss_during_a_recovery_leaves_too_few(tmp_path):
    with elastic_job(tmp_path, "lose_one_during_a_recovery") as job:
        job.launch(1, "-np", 3, "-min-np", 2)

        def is_forming():
            record = job.registry.read()
            return record and job.registry.store.get(f"worker/{record.token}/0")

        job.until(lambda: b"[1, 0]" in (is_forming() or b""), "worker 0 in version 1")
        job.finish()
        job.until(lambda: list(tmp_path.glob("checkpoints/*.kungfu")), "checkpoint", timeout=20)


@pytest.mark.slow
def test_a_default_job_keeps_its_members_through_resets_and_an_outage(tmp_path):
    env = {"KUNGFU_LINK_TIMEOUT": "6s"}
    with (
        bridged_hosts(2) as (near, far),
        elastic_job(tmp_path, url=f"tcp://{near.address}:4000", env=env) as job,
    ):

        def commits_on():
            count = len(job.reports("committed"))
            job.until(lambda: len(job.reports("committed")) > count + 4, "commit")

        def to_store():
            return {each for each in far.connections() if each.remote.endswith(":4000")}

        (tmp_path / "verbose").touch()
        for host in (near, far):
            job.launch(host.address, "-np", 2, "-min-np", 1, "-slots", 1, prefix=host.prefix)
        version = job.training(2)[0]["version"]
        with ExitStack() as stack:
            dark = to_store()
            filters = [stack.enter_context(far.darken(each)) for each in dark]
            # Both launcher and worker watch the record, and the launcher waits for questions.
            job.until(lambda: len(to_store() - dark) >= 3, "new connections")
            assert sum(each.packets > 0 for each in filters) >= 3
        for host in (far, near, far):
            assert host.reset()
            commits_on()
        before = far.retransmissions
        far.go_dark()
        time.sleep(5)
        far.come_back()
        commits_on()
        assert far.retransmissions > before
        job.finish(near.address, far.address)
        job.check_weights(2)
        assert {entry["version"] for entry in job.reports("entered")} == {version}
        assert len(job.reports("entered")) == 2 and "was lost" not in job.output


@pytest.mark.slow
def test_a_partition_leaves_one_job(tmp_path):
    env = {"KUNGFU_LINK_TIMEOUT": "3s", "KUNGFU_JOIN_TIMEOUT": "12s"}
    with (
        bridged_hosts(2) as (near, far),
        elastic_job(tmp_path, url=f"tcp://{near.address}:4000", env=env) as job,
    ):
        (tmp_path / "verbose").touch()
        flags = "-min-np", 1, "-heartbeat-timeout", 4
        job.launch(near.address, "-np", 1, *flags, prefix=near.prefix)
        job.training(1)
        # The side that is cut off is the larger, and could train on by itself.
        job.launch(far.address, "-np", 2, *flags, prefix=far.prefix)
        whole = job.training(3)[0]["version"]
        far.go_dark()
        assert workers_of(job.training(1, whole)) == [0]
        assert job.launchers[far.address].wait(90) == 1, job.output
        job.finish(near.address)
        job.check_weights(1)
        later = [each for each in job.reports("committed") if each["version"] > whole]
        assert set(workers_of(later)) == {0}


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_short_churn(tmp_path):
    assert churn(tmp_path, 15, seed=1).total() == 15


def test_a_kungfu_script_follows_its_schedule(tmp_path):
    with elastic_job(tmp_path, "follow_schedule", [1, 3, 3, 2, 1, 2]) as job:
        job.launch(1, "-min-np", 1, "-slots-per-host", 4)
        job.finish(1)
        # Each digit is the size at one step.
        ends = job.reports("ended")
        expected = [("detached", 331), ("detached", 2331), *[("finished", 212331)] * 2]
        assert sorted((end["reason"], end["total"]) for end in ends) == expected
        assert len({end["uid"] for end in ends}) == 4


def test_resize_answers_every_rank(tmp_path):
    with elastic_job(tmp_path, "resize_directly") as job:
        job.launch(1, "-np", 2, "-min-np", 1)
        job.finish(1)
        assert ["Cannot have 99" in each["text"] for each in job.reports("refused")] == [True] * 2
        answers = {each["rank"]: each["answer"] for each in job.reports("resized")}
        assert answers == {0: [True, False], -1: [True, True]}


def test_a_loss_inside_resize_does_not_fail_the_job(tmp_path):
    with elastic_job(tmp_path, "lose_one_in_the_last_resize") as job:
        job.launch(1, "-np", 2, "-min-np", 1)
        job.until(lambda: job.reports("resizing"), "call of resize")
        job.finish(1)
        assert [(each["answer"], each["size"]) for each in job.reports("resized")] == [
            ([True, False], 1)
        ]


def test_reload_mode_starts_new_workers_from_the_progress(tmp_path):
    with elastic_job(tmp_path, "reload_on_schedule", [1, 1, 2, 1]) as job:
        job.launch(1, "-min-np", 1, "-slots-per-host", 2, "-elastic-mode", "reload")
        job.finish(1)
        ends = [(end["reason"], end["steps"]) for end in job.reports("ended")]
        assert ends == [("reload", [0, 2]), *[("reload", [2, 3])] * 2, ("finished", [3, 4])]
