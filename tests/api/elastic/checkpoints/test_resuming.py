"""A job resumes from all of its newest checkpoint and from no other job's, or it fails."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

import kungfu as kf
from kungfu.elastic import PerRank, State, run
from support import jobs
from support.checkpointing import (
    TWO_HOSTS,
    die,
    is_first_time,
    new_state,
    run_job,
    saved_step,
    take_step,
    train,
)
from support.disturbing import resize


def trained(folder, steps, *, new_fields=(), **fields):
    state = new_state(**fields)
    state.checkpoint_to(folder, commits=1, **{"new_fields": new_fields} if new_fields else {})
    train(state, steps)
    return state


class Hook:
    """A field that calls `on_load` when it is given a saved value."""

    def __init__(self, on_load=lambda: None):
        self.value, self.on_load = "made", on_load

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        if state["value"] == "saved":
            self.on_load()
        self.value = state["value"]


def saved_hook():
    hook = Hook()
    hook.value = "saved"
    return hook


def refuse():
    raise RuntimeError("not for this script")


def test_a_field_that_the_checkpoint_lacks_is_named_unless_it_is_new(tmp_path):
    trained(tmp_path, 2, hook=saved_hook())
    renamed = State(step=0, w=np.ones(3), hook=Hook())
    renamed.checkpoint_to(tmp_path)
    for load in (run(lambda state: None), lambda state: state.load_checkpoint(tmp_path)):
        with pytest.raises(ValueError, match=r"(?s)lacks the field 'w'.*'weights'.*new_fields"):
            load(renamed)
        assert (renamed.step, renamed.hook.value) == (0, "made")
    with pytest.raises(ValueError, match="'replica'"):
        new_state(hook=Hook(), replica=PerRank(0, inherit=True)).load_checkpoint(tmp_path)
    with pytest.raises(TypeError, match="new_fields"):
        renamed.load_checkpoint(tmp_path, new_fields="w")

    grown = trained(tmp_path, 3, hook=Hook(), rng=PerRank(5), best=7, new_fields=["best"])
    assert (grown.hook.value, grown.rng, grown.best) == ("saved", 5, 7)
    # Once it is in the file, a field that was new is loaded like any other.
    assert trained(tmp_path, 3, hook=Hook(), best=0, new_fields=["best"]).best == 7
    assert trained(tmp_path, 3, hook=Hook(), best=PerRank(0)).best == 0


def test_a_load_that_fails_changes_nothing(tmp_path):
    trained(tmp_path, 2, extra=1, hook=PerRank(saved_hook(), inherit=True))
    state = new_state(hook=PerRank(Hook(refuse), inherit=True))
    with pytest.raises(ValueError, match=r"'hook'.*not for this script"):
        state.load_checkpoint(tmp_path)
    assert (state.step, state.weights.tolist(), hasattr(state, "extra")) == (0, [1] * 3, False)


def test_load_checkpoint_gives_way_only_to_another_folders_checkpoint(tmp_path, caplog):
    def fine_tune(path, folder, steps):
        state = new_state()
        state.load_checkpoint(path)
        state.checkpoint_to(folder, commits=1)
        caplog.clear()
        train(state, steps)
        return caplog.text

    trained(tmp_path / "a", 3)
    older = min(tmp_path.glob("a/*.kungfu"))
    assert f"Resumed from {older}" in fine_tune(older, tmp_path / "b", 2)
    assert f"in place of {older}" in fine_tune(older, tmp_path / "b", 4)
    assert saved_step(tmp_path / "b") == 4
    with pytest.raises(ValueError, match="resumes from the newer"):
        fine_tune(older, tmp_path / "a", 4)
    fine_tune(tmp_path / "a", tmp_path / "a", 5)
    assert saved_step(tmp_path / "a") == 5


def test_two_states_cannot_write_to_one_folder(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    first, second = new_state(), new_state()
    first.checkpoint_to(tmp_path)
    second.checkpoint_to(tmp_path / "link")
    with pytest.raises(kf.KungFuError, match="Another State"):
        train(first, 1)
    train(second, 1, checkpoint=True)
    # As when a notebook's cell runs again.
    trained(tmp_path, 2)
    with pytest.raises(kf.KungFuError, match="Another State"):
        train(second, 3, checkpoint=True)
    assert saved_step(tmp_path) == 2


def test_a_job_does_not_write_behind_a_newer_checkpoint(tmp_path):
    trained(tmp_path / "other", 9)
    state = trained(tmp_path / "own", 2)
    foreign = max(tmp_path.glob("other/*.kungfu"))
    foreign.rename(tmp_path / "own" / foreign.name)
    with pytest.raises(kf.KungFuError, match=f"newer checkpoint .*{foreign.name}"):
        train(state, 3)


def hold_a_folder(folders, has_loader):
    def wait():
        if state.step == 3:
            if has_loader and os.fork() == 0:
                while not Path(folders[0], "stop").exists() and time.monotonic() < deadline:
                    time.sleep(0.05)
                os._exit(0)
            while not any(Path(folders[0]).glob("*3.kungfu")) and time.monotonic() < deadline:
                time.sleep(0.01)
            jobs.report("holding")
            time.sleep(60 * has_loader)

    deadline, state = time.monotonic() + 60, new_state()
    state.checkpoint_to(folders[kf.rank()], commits=1)
    train(state, 4, after_commit=wait)


@pytest.mark.slow
def test_a_second_job_is_refused_until_the_first_has_crashed(tmp_path):
    a, b, c = (str(tmp_path / name) for name in "abc")
    try:
        with jobs.ranks(hold_a_folder, [0, 1], [a, b], True) as first:
            for rank in first:
                rank.await_report("holding")
            assert "starting afresh" in first[0].output
            # The two meet only in a folder to which neither is writing.
            with jobs.ranks(hold_a_folder, [0, 1], [c, b], False) as second:
                for rank in second:
                    assert rank.process.wait(60) == 1
                    assert f"Another job is running with its checkpoints in {b}" in rank.output
            assert saved_step(a) == 3 and not list(tmp_path.glob("c/*.kungfu"))
        # The first's ranks have been killed, and the processes that they forked live on.
        with jobs.ranks(hold_a_folder, [0, 1], [a, a], False) as third:
            for rank in third:
                rank.succeed()
            assert f"Resumed from {a}/commit-0000000003.kungfu" in third[0].output
        assert saved_step(a) == 4
    finally:
        Path(a, "stop").touch()


def own_folder(folder):
    return Path(folder, os.environ["KUNGFU_SELF_SPEC"].partition(":")[0])


def resume_badly(folder, fault, is_shared=False):
    def die_once():
        if is_first_time(folder, "died"):
            die()

    state = new_state(hook=Hook({"refuse": refuse, "die": die_once}.get(fault, lambda: None)))
    state.checkpoint_to(Path(folder, "127.0.0.1") if is_shared else own_folder(folder), commits=1)
    if fault == "die early" and kf.rank() == 0:
        die()
    train(state, 5, after_commit=lambda: print("trained step", state.step))


@pytest.mark.parametrize(
    ("fault", "flags", "reason"),
    [
        ("refuse", "-max-restarts 1", "not for this script"),
        ("die", "", "newest checkpoint, of commit 3"),
        ("die early", "", "newest checkpoint, of commit 3"),
    ],
)
def test_a_job_fails_if_its_newest_checkpoint_is_not_loaded(tmp_path, fault, flags, reason):
    trained(tmp_path / "127.0.0.1", 3, hook=saved_hook())
    trained(tmp_path / "127.0.0.2", 1, hook=Hook())
    output = run_job(1, resume_badly, f"{TWO_HOSTS} -min-np 1 {flags}", tmp_path, fault)
    assert reason in output and "] trained step" not in output


@pytest.mark.parametrize(("flags", "is_shared"), [("", True), ("-max-restarts 1", False)])
def test_a_job_outlives_its_reader_if_another_can_read(tmp_path, flags, is_shared):
    trained(tmp_path / "127.0.0.1", 3, hook=saved_hook())
    flags = f"{TWO_HOSTS} -min-np 1 {flags}"
    output = run_job(0, resume_badly, flags, tmp_path, "die", is_shared)
    assert "trained step 4" in output and "trained step 1" not in output


def take_joiners(folder):
    """The first joiner's script has another field. The second's host has a newer checkpoint."""
    worker = int(os.environ["KUNGFU_WORKER_ID"].partition("/")[2])
    state = new_state(warm_up=1, **{"renamed": 0} if worker == 1 else {})
    state.checkpoint_to(Path(folder, "newer" if worker == 3 else "own"))

    @run
    def grow(state):
        print("joined", worker, state)
        if state.step == 0:
            del state.warm_up
        state.late = 1
        take_step(state)
        resize(kf.size() + 1, state.commit)

    grow(state)


def test_joiners_must_have_the_same_fields_and_no_newer_checkpoint(tmp_path):
    trained(tmp_path / "newer", 1)
    (tmp_path / "newer/commit-0000000001.kungfu").rename(tmp_path / "newer/commit-99999.kungfu")
    output = run_job(1, take_joiners, "-np 1 -min-np 1 -max-np 3", tmp_path)
    assert "State has the field 'renamed', which that of rank 0 lacks" in output
    assert "joined 2 <State of step, weights, late>" in output
    assert "has not loaded the newer checkpoint" in output
    assert "joined 1" not in output and "joined 3" not in output


def differ_between_ranks(folder):
    state = new_state()
    if kf.rank() == 1:
        state.checkpoint_to(folder)
    with pytest.raises(kf.MismatchError, match="rank 0 has not"):
        train(state, 1)
    state.checkpoint_to(folder)
    train(state, 2, checkpoint=kf.rank() == 1)
    assert saved_step(folder) == 2


def test_any_rank_may_ask_for_a_checkpoint_but_all_must_name_a_folder(tmp_path):
    jobs.launch(differ_between_ranks, [2], str(tmp_path))
