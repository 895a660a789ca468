"""A job that exits 0 has written each checkpoint, and has hidden no error by losing workers."""

import errno
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

import kungfu as kf
from support.checkpointing import (
    die,
    during_writes,
    finish,
    is_first_time,
    new_state,
    run_job,
    saved_step,
    start,
    take_step,
    train,
)

ELASTIC = "-np 3 -min-np 1"


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def train_on_a_full_disk(folder, is_asked):
    during_writes(fill_the_disk)
    state = new_state()
    state.checkpoint_to(folder, commits=2)
    train(
        state, 2 if is_asked else 100, checkpoint=is_asked, after_commit=lambda: print(state.step)
    )


@pytest.mark.parametrize(("flags", "is_asked"), [(ELASTIC, True), ("-np 2", False)])
def test_a_full_disk_fails_the_job(tmp_path, flags, is_asked):
    output = run_job(1, train_on_a_full_disk, flags, tmp_path, is_asked)
    assert "No space left" in output and (is_asked or "3 times in a row" in output)
    # The third write begins at step 6, and has ended before the fourth.
    assert f"] {1 if is_asked else 8}\n" not in output


@pytest.mark.parametrize(("failing", "saved"), [({2, 4, 8, 10}, 11), ({10, 11}, None)])
def test_a_last_periodic_write_that_fails_is_made_up_for(tmp_path, monkeypatch, failing, saved):
    monkeypatch.setattr(os, "fsync", os.fsync)
    during_writes(
        lambda: any(any(tmp_path.glob(f".commit-{n:010}.*")) for n in failing) and fill_the_disk()
    )
    state = new_state()
    state.checkpoint_to(tmp_path, commits=2)
    try:
        if saved is None:
            with pytest.raises(OSError, match="No space left"):
                train(state, 11)
        else:
            train(state, 11)
    finally:
        kf.shutdown()
    assert saved_step(tmp_path) == (saved or 8)


def lose_a_writer_that_has_failed(folder):
    @kf.elastic.run
    def loop(state):
        try:
            while state.step < 1:
                take_step(state)
                state.commit(checkpoint=True)
        except OSError:
            if kf.rank() == 0:
                die()
            with suppress(kf.KungFuError):
                kf.barrier()
            raise

    during_writes(fill_the_disk)
    state = new_state()
    state.checkpoint_to(folder)
    loop(state)


def test_a_loss_does_not_hide_a_failed_write(tmp_path):
    assert "No space left" in run_job(1, lose_a_writer_that_has_failed, "-np 2 -min-np 1", tmp_path)


def lose_writers(folder):
    """The disk has room for `keep` + 1 files."""

    def disturb():
        if len(list(Path(folder, "saved").glob("*commit*"))) > 3:
            fill_the_disk()
        if state.step in (3, 5) and is_first_time(folder, f"write {state.step}"):
            die()

    during_writes(disturb)
    state = new_state()
    state.checkpoint_to(Path(folder, "saved"), keep=2)
    train(state, 5, checkpoint=True)


def test_a_write_is_repeated_if_its_writer_is_killed(tmp_path):
    assert run_job(0, lose_writers, ELASTIC, tmp_path).count("after 2") == 1
    assert saved_step(tmp_path / "saved") == 5
    names = sorted(path.name for path in tmp_path.glob("saved/*commit*"))
    assert names == ["commit-0000000004.kungfu", "commit-0000000005.kungfu"]


def train_until_told_to_leave(folder, is_full):
    def step():
        Path(folder, "training").touch()
        time.sleep(0.02)

    during_writes(fill_the_disk if is_full else lambda: is_first_time(folder, "write") and die())
    state = new_state()
    state.checkpoint_to(Path(folder, "saved"))
    train(state, 3000, after_commit=step)
    print("left at step", state.step)


@pytest.mark.parametrize("is_full", [False, True])
def test_the_last_workers_leave_only_once_one_has_written(tmp_path, is_full):
    launcher = start(train_until_told_to_leave, "-np 2 -min-np 1", tmp_path, is_full)
    deadline = time.monotonic() + 60
    while not (tmp_path / "training").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    launcher.terminate()
    if is_full:
        assert "none could write a checkpoint" in finish(launcher, 1)
    else:
        output = finish(launcher, 143)
        assert f"left at step {saved_step(tmp_path / 'saved')}\n" in output


def meet_a_bug(folder, where):
    def bug(place):
        if where == place and kf.rank() == 0:
            if place == "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            raise RuntimeError("a bug")

    def step():
        # After the commit, so that no rollback comes back to it.
        if state.step in (1, 2):
            bug("inside")
            bug("crash")

    state = new_state()
    bug("before")
    train(state, 3, after_commit=step)
    bug("between")
    train(state, 4)
    bug("after")


@pytest.mark.parametrize("where", ["before", "inside", "between", "after"])
@pytest.mark.slow
def test_a_bug_in_rank_0s_code_fails_the_job(tmp_path, where):
    assert "raised RuntimeError: a bug" in run_job(1, meet_a_bug, ELASTIC, tmp_path, where)


def test_a_crash_in_rank_0s_code_fails_the_job(tmp_path):
    assert "second worker has now met SIGSEGV" in run_job(
        139, meet_a_bug, ELASTIC, tmp_path, "crash"
    )


class EnoughError(Exception):
    pass


def meet_errors_that_pass(folder):
    def step():
        if state.step == 2:
            raise EnoughError
        if state.step == 3 and kf.rank() == 0:
            raise RuntimeError("this host's GPU has failed")
        if state.step == 4 and kf.rank() == 0:
            raise MemoryError

    state = new_state()
    state.checkpoint_to(folder)
    with pytest.raises(EnoughError):
        train(state, 5, after_commit=step)
    train(state, 5, checkpoint=True, after_commit=step)


def test_a_job_outlives_errors_that_are_caught_or_strike_one_worker(tmp_path):
    run_job(0, meet_errors_that_pass, ELASTIC, tmp_path)
    assert saved_step(tmp_path) == 5


def train_on_a_bad_host():
    """The script wraps every error, so the others' answer to the loss comes from the same line."""

    @kf.elastic.run
    def loop(state):
        while state.step < 4:
            try:
                if state.step == 2 and os.environ["KUNGFU_SELF_SPEC"].startswith("127.0.0.2"):
                    raise OSError("this host has lost its disk")
                take_step(state)
            except Exception as error:
                time.sleep(0 if isinstance(error, OSError) else 1)
                raise RuntimeError("the step failed") from error
            state.commit()
        print("weights", state.weights[0])

    loop(new_state())


def test_a_job_outlives_a_host_whose_workers_all_fail():
    output = run_job(0, train_on_a_bad_host, "-np 3 -min-np 1 -H 127.0.0.1:1,127.0.0.2:2")
    assert f"weights {1.0 + sum(range(5))}" in output


def catch_a_loss():
    @kf.elastic.run
    def loop(state):
        while state.step < 4:
            if state.step == 2 and kf.size() == 2 and kf.rank() == 1:
                die()
            with suppress(RuntimeError):  # As scripts do that skip a batch for want of memory.
                take_step(state)
            state.commit()
        print("weights", state.weights[0])

    loop(new_state())


def test_a_step_whose_error_was_caught_is_not_committed():
    assert f"weights {1.0 + sum(range(5))}" in run_job(0, catch_a_loss, "-np 2 -min-np 1")


def lose_rank_0_while_it_alone_loads(folder):
    state = new_state()
    is_loader = kf.rank() == 0
    kf.barrier()
    if is_loader:
        if is_first_time(folder, "killed"):
            die()
        state.weights[:] = 100
    train(state, 1)
    print("weights", state.weights[0])


def test_nobody_trains_without_what_only_rank_0_would_have_loaded(tmp_path):
    output = run_job(1, lose_rank_0_while_it_alone_loads, ELASTIC, tmp_path)
    assert "lost before it had handed over" in output and "] weights" not in output
    (tmp_path / "killed").unlink()
    output = run_job(0, lose_rank_0_while_it_alone_loads, f"{ELASTIC} -max-restarts 1", tmp_path)
    assert output.count("] weights 101.0") == output.count("] weights") > 0
