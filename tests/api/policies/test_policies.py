"""Policies in a job of fixed size. Those that resize it are in elastic/test_algorithms.py."""

import time

import numpy as np
import pytest

import kungfu as kf
from kungfu import monitors, policies
from kungfu.algorithms import SynchronousSGD
from kungfu.collective.strategies import resolve_strategy
from kungfu.policies import Policy, PolicyRunner
from support.checks import each_check, run_checks
from support.forking import fork_ranks

HOOKS = "before_train before_epoch before_step after_step after_epoch after_train".split()


def check_order():
    log, recorders = [], [Policy(), Policy()]
    for index, recorder in enumerate(recorders):
        for hook in HOOKS:
            setattr(recorder, hook, lambda run, entry=(hook, index): log.append(entry))
    run = PolicyRunner(recorders, batch_size=1 + kf.rank())
    for hook in HOOKS:
        getattr(run, hook)()
    assert log == [(hook, i) for hook in HOOKS for i in ((0, 1) if "before" in hook else (1, 0))]
    assert (run.step, run.epoch, run.samples) == (1, 1, 6)


class Lone(Policy):
    def after_step(self, run):
        if run.step == 3 and kf.rank() > 0:
            run.propose(batch_size=10 * kf.rank())
        if run.step == 5 and kf.rank() == 2:
            run.propose(stop=True)


def assert_decisions(agree_every, expected):
    run, batches = PolicyRunner([Lone()], batch_size=1, agree_every=agree_every), []
    run.before_train()
    while not run.stopped:
        run.before_step()
        batches.append(run.batch_size)
        run.after_step()
    assert (batches, run.samples) == (expected, 3 * sum(expected))


def propose_a_size_that_cannot_be_had():
    run = PolicyRunner([policies.ScheduledSize("3:1,4:1")], batch_size=1)
    for _ in range(3):
        run.after_step()


def check_batch_size():
    """The noise scale is 96, then 1,536, then 6. The job is resumed between them."""
    random, saved = np.random.default_rng(kf.rank()), None
    for noise_scale, expected in [(96, 32), (1536, 100), (6, 4)]:
        monitor = monitors.GradientNoiseScale(4, alpha=0.5)
        policy = policies.NoiseScaleBatchSize(monitor, most=100, every=6)
        algorithm, run = SynchronousSGD([monitor]), PolicyRunner([policy], batch_size=4)
        if saved:
            run.load_state_dict(saved[0])
            algorithm.load_state_dict(saved[1])
        for _ in range(48):
            run.before_step()
            gradient = random.normal(1, (noise_scale / run.batch_size) ** 0.5, 2000)
            algorithm.before_step(None, gradient)
            algorithm.after_step(None)
            run.after_step()
        assert run.batch_size == expected
        saved = run.state_dict(), algorithm.state_dict()


def steps_on_a_tree(seconds_on_a_tree):
    """The clock is the test's. Steps take 1 s at first, and 2 s from the tenth."""
    clock, policy, in_use = [0.0], policies.SwitchStrategy(every=4), []
    time.perf_counter = lambda: clock[0]
    run = PolicyRunner([policy], batch_size=8)
    chosen, set_strategy = ["AUTO"], kf.Group.set_strategy

    def record(group, strategy):
        set_strategy(group, strategy)
        chosen.append(strategy)

    kf.Group.set_strategy = record
    for step in range(1, 31):
        run.before_step()
        assert kf.all_reduce(np.ones(5000))[0] == 3
        clock[0] += 1 if step < 10 else seconds_on_a_tree if policy.tree else 2
        run.after_step()
        is_original = resolve_strategy(chosen[-1], 3) == resolve_strategy("AUTO", 3)
        assert is_original == (policy.tree is None)
        in_use += [step] * (policy.tree is not None)
    assert kf.consensus(str(policy.tree))
    return in_use


def check_strategy():
    assert steps_on_a_tree(3) == list(range(13, 17))
    assert steps_on_a_tree(1.5) == list(range(13, 31))


def check_decisions():
    assert_decisions(1, [1, 1, 1, 10, 10])
    assert_decisions(4, [1] * 4 + [10] * 4)


def run_on_a_rank(checks):
    run_checks(globals(), checks)
    kf.barrier()


@each_check(__file__)
def test_policies_decide_for_all_ranks_at_one_step(checks):
    assert fork_ranks(run_on_a_rank, [0, 0, 1], arguments=[checks]) == [""] * 3


def test_a_size_that_cannot_be_had_is_refused_once():
    first, *others = fork_ranks(propose_a_size_that_cannot_be_had, [0, 0, 1])
    assert first.count("refused. Cannot have 4 workers: the job has a fixed size of 3") == 1
    assert others == ["", ""]


def test_schedules_are_read_as_people_write_them():
    assert policies.ScheduledSize(" 2:100, 4 : 50,\n").stages == [(2, 100), (4, 50)]
    for text in ("", "2", "0:5", "2:-1", "2:1;3:1"):
        with pytest.raises(ValueError, match="is not size:steps"):
            policies.ScheduledSize(text)


def test_a_runner_refuses_the_state_of_other_policies():
    state = PolicyRunner([Lone()], batch_size=1).state_dict()
    with pytest.raises(ValueError, match=r"of the policies \['Lone'\], but the runner has \[\]"):
        PolicyRunner([], batch_size=1).load_state_dict(state)
