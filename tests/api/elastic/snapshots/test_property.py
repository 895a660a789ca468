"""Random States through commits, rollbacks, joins and resumes, against an undisturbed run."""

import gc
import random
from pathlib import Path

import pytest

import kungfu as kf
from support.disturbing import die_once, launch, resize
from support.forking import fork_job
from support.random_scripts import STEPS, Script, undisturbed
from support.states import (
    begin_membership,
    roll_back,
    sync,
)


def assert_undisturbed(script, state, expected, *facts):
    got, wanted = script.contents(state), expected[state.step]
    assert got == wanted, (
        f"seed {script.seed}, step {state.step}",
        *facts,
        first_difference(got, wanted),
    )


def first_difference(got, wanted):
    if type(got) is type(wanted) and isinstance(got, dict | list) and len(got) == len(wanted):
        for key in wanted if isinstance(got, dict) else range(len(got)):
            if got[key] != wanted[key]:
                return key, *first_difference(got[key], wanted[key])
    return got, wanted


@pytest.mark.slow
def test_every_kind_of_change_on_two_ranks():
    fork_job(disturb, [0, 0], 12)


def disturb(seeds):
    for seed in range(seeds):
        disturb_one(seed)


def disturb_one(seed):
    """A rank that is lost, or a job that starts again, makes its script anew in this process."""
    draw, expected, events = random.Random(seed), undisturbed(seed), []

    def start(rank):
        script = Script(seed, rank)
        state = kf.elastic.State(**script.fields)
        script.fields = dict.fromkeys(script.fields)
        state.checkpoint_to(f"seed {seed}", allow_pickle=True)
        return script, state

    def begin(source):
        sync(state, source)
        begin_membership(state)
        assert_undisturbed(script, state, expected, events)

    script, state = start(kf.rank())
    begin(0)
    while state.step < STEPS - 2:
        event = draw.choice(["none", "resize", "crash", "lag", "join", "resume"])
        source = 0 if event in ("join", "resume") else draw.randrange(2)
        events.append((event, source, state.step))
        is_other = kf.rank() != source
        script.step(state)
        if not (event == "lag" and is_other):
            state.commit(checkpoint=event == "resume")
        assert_undisturbed(script, state, expected, events)
        if event in ("crash", "lag"):
            script.step(state)
            roll_back(state)
        elif event == "resume" or (event == "join" and is_other):
            del script, state
            gc.collect(1)
            script, state = start(1 + kf.rank())
        if event != "none":
            begin(source)


@pytest.mark.slow
@pytest.mark.long
def test_a_real_job_that_loses_and_gains_workers_and_starts_again(tmp_path):
    for last_step in (STEPS // 2, STEPS):
        launch(train_all, ["-np", "2", "-min-np", "1"], str(tmp_path), last_step)
    assert len(list(tmp_path.glob("passed *"))) == 4


def train_all(folder, last_step):
    """Eight scripts in one State, so that they share the cost of starting workers."""
    gc.freeze()
    scripts = [Script(100 + seed, kf.rank()) for seed in range(8)]
    expected = [undisturbed(script.seed) for script in scripts]
    state = kf.elastic.State(parts=[script.fields for script in scripts], step=0)
    state.checkpoint_to(Path(folder, "checkpoints"), allow_pickle=True)
    parts = [Attributes(script.fields) for script in scripts]

    @kf.elastic.run
    def train(state):
        while state.step < last_step:
            for script, part, wanted in zip(scripts, parts, expected, strict=True):
                assert_undisturbed(script, part, wanted)
                script.step(part)
            if state.step == 5:
                die_once(folder, "after a step", 0)
            kf.barrier()
            state.step += 1
            state.commit()
            if state.step == 8:
                resize(2, state.commit)
        state.commit(checkpoint=True)

    train(state)
    for script, part, wanted in zip(scripts, parts, expected, strict=True):
        assert part.step == last_step
        assert_undisturbed(script, part, wanted)
    Path(folder, f"passed {last_step} {kf.rank()}").touch()


class Attributes:
    def __init__(self, fields):
        self.__dict__ = fields
