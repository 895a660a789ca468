import pytest

from kungfu.cli.job import arguments_after

# The first start has a stuck batch in its second epoch, and the next a crash in its second.
SCRIPT = """
    import os, sys, time
    from kungfu.cluster.environment import Settings, discover_job
    from kungfu.cluster.rendezvous import Rendezvous, report_progress
    rank, epochs = int(os.environ["RANK"]), int(sys.argv[2])
    rendezvous = Rendezvous(discover_job(os.environ), Settings())
    print("started", *sys.argv[1:])
    for epoch in range(epochs):
        if epoch == 1 and epochs > 2:
            rendezvous.exchange("127.0.0.1:1")  # Both have reported the first epoch.
            if rank == 1 and epochs == 3:
                sys.exit(7)
            report_progress("begin" if rank == 1 else "epoch")
            time.sleep(100)
        report_progress("begin")
        report_progress("end")
        report_progress("epoch")
    report_progress("trainend")
"""
STARTS = [f"started --n-epochs {rest}" for rest in ("2 --restart 1", "3 --restart 1", "4")]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("p --n-epochs 10 --lr 10", "p --n-epochs 7 --lr 10"),
        ("p --num-epochs=3", "p --num-epochs=0"),
        ("p --num-epochs many --n-epochs", "p --num-epochs many --n-epochs"),
    ],
)
def test_a_restart_asks_for_the_epochs_that_are_left(before, after):
    assert arguments_after(before.split(), 3) == [*after.split(), "--restart", "1"]


@pytest.mark.slow
def test_a_stuck_batch_and_a_crash_restart_every_host(launcher, port):
    flags = f"-np 2 -H 127.0.0.1,127.0.0.2 -port {port} -auto-recover 2s -logdir logs -self"
    program = [*launcher.script(SCRIPT), "--n-epochs", "4"]
    jobs = [launcher.start(flags, f"127.0.0.{host}", program) for host in (1, 2)]
    for job in jobs:
        assert job.wait().lines == STARTS
        assert "rank 1 took over 2s (-auto-recover). Restarting the job, with 1 epoch" in job.err
        assert "127.0.0.2 exited with status 7. Restarting the job, with 2 epochs" in job.err
    assert (launcher.folder / "logs/127.0.0.2.1.stdout.log").read_text().splitlines() == STARTS[
        ::-1
    ]


@pytest.mark.parametrize(
    ("flags", "starts", "reason"),
    [("", 4, "3 restarts in a row finished no epoch"), ("-reset-limit 1", 2, "-reset-limit is 1")],
)
def test_a_script_that_always_fails_ends_the_job(launcher, flags, starts, reason):
    job = launcher.start("-auto-recover 10s", flags, ["sh", "-c", "echo started; exit 5"]).wait(5)
    assert job.lines == ["started"] * starts
    assert f"exited with status 5. No restart: {reason}" in job.err


def test_a_failure_after_training_is_final(launcher):
    script = "import kungfu.cluster.rendezvous as r; r.report_progress('trainend'); exit(3)"
    job = launcher.start("-auto-recover 10s", script=script).wait(3)
    assert "No restart: training had ended" in job.err and "Restarting" not in job.err


def test_an_error_after_each_epoch_is_not_restarted_away(launcher):
    script = """
        import sys
        from kungfu.cluster.rendezvous import report_progress
        for epoch in range(int(sys.argv[2])):
            report_progress("epoch")
            raise OSError("No space left on device")
    """
    job = launcher.start("-auto-recover 10s", [*launcher.script(script), "--n-epochs", "2"]).wait(1)
    assert job.err.count("Restarting") == 1 and "No restart: no epoch is left" in job.err


@pytest.mark.parametrize("flags", ["-H 127.0.0.1,127.0.0.2", "-min-np 2"], ids=["fixed", "elastic"])
def test_a_plain_script_is_run_again_as_it_is(launcher, flags):
    facts = "$TORCHELASTIC_RESTART_COUNT/$TORCHELASTIC_MAX_RESTARTS $MASTER_ADDR $*"
    meet = "f=$TORCHELASTIC_RESTART_COUNT; touch $f.$RANK"
    meet += "; until [ -e $f.0 -a -e $f.1 ]; do sleep 0.02; done"
    program = ["sh", "-c", f"echo {facts}; {meet}; exit 5", "sh", "--n-epochs", "3"]
    job = launcher.start("-np 2 -max-restarts 2", flags, program).wait(5)
    assert job.lines == [f"{count}/2 127.0.0.1 --n-epochs 3" for count in (0, 0, 1, 1, 2, 2)]
