"""Algorithms, monitors and policies in real jobs that grow, shrink, lose a rank and resume.

The ranks' gradients differ, but their mean is 1. So each step lowers the mean model by RATE.
"""

import json
import os
import signal
import time

import numpy as np
import pytest

import kungfu as kf
import kungfu.python
from kungfu import algorithms, monitors, policies
from kungfu.elastic import PerRank, State
from support import jobs
from support.forking import fork_ranks

RATE = 0.125
HOSTS = "-H", "127.0.0.1:2,127.0.0.2:3"


def make_algorithms():
    return [
        algorithms.SynchronousSGD([monitors.GradientNoiseScale(4, interval=2)]),
        algorithms.AdaptiveSGD(0),  # Its switch would take rank 0's model, not the mean.
        algorithms.SynchronousAveraging(),
        algorithms.LocalSGD(4),
        algorithms.StochasticGradientPush(overlap=2),
        algorithms.StochasticGradientPush(overlap=1, within_hosts=True),
        algorithms.DecentralizedSGD(),
        algorithms.DiLoCo(4, fragments=2, overlap=1, outer_rate=1, outer_momentum=0),
        algorithms.PairAveraging(),
    ]


def take_step(algorithm, weights):
    gradient = np.full(weights.shape, 1 + kf.rank() - (kf.size() - 1) / 2)
    algorithm.before_step(weights, gradient)
    weights -= RATE * gradient
    algorithm.after_step(weights)


def means(trained):
    """Pair averaging is left out, since it does not keep the mean."""
    return np.array([algorithm.average(weights) for algorithm, weights in trained[:-1]])


def check_steps(trained):
    before = means(trained)
    for _ in range(3):
        for algorithm, weights in trained:
            take_step(algorithm, weights)
    np.testing.assert_allclose(means(trained), before - 3 * RATE, atol=1e-9)
    assert kf.consensus(np.array([algorithm.step for algorithm, _ in trained[:-1]]))
    assert kf.consensus(trained[0][0].monitors[0].value)
    assert kf.consensus(trained[1][1])
    assert kf.consensus(trained[-2][0].state_dict()["global_weights"])


def check_that_pairs_exchange(algorithm, weights):
    earlier, deadline = algorithm.exchanges, time.monotonic() + 30
    while not kf.all_reduce(int(algorithm.exchanges > earlier), op="min"):
        assert time.monotonic() < deadline
        take_step(algorithm, weights)
        time.sleep(0.01)


def make_state(folder):
    trained = [(algorithm, np.zeros(3)) for algorithm in make_algorithms()]
    run = policies.PolicyRunner([policies.ThroughputSize(5, every=2)], batch_size=4)
    state = State(trained=PerRank(trained, inherit=True), run=run, sizes=[])
    state.checkpoint_to(folder)
    return state


@kf.elastic.run
def follow_throughput(state):
    """A third rank pays, and a fourth does not. Back at 3, rank 0 dies in the middle of a step."""
    clock, run = [0.0], state.run
    time.perf_counter = lambda: clock[0]
    state.sizes.append(kf.size())
    if len(state.sizes) > 1:
        assert not kf.consensus(state.trained[2][1]), "the ranks should keep their own models"
        # As if the ranks had rolled back to different commits.
        state.trained[1][1][:] += kf.rank()
        for algorithm, weights in state.trained:
            take_step(algorithm, weights)
    run.before_train()
    check_steps(state.trained)
    check_that_pairs_exchange(*state.trained[-1])
    state.commit()
    if state.sizes == [2, 3, 4, 3, 2]:
        state.commit(checkpoint=True)
        return jobs.report("saved", step=run.step, means=means(state.trained).tolist())
    for _ in range(600):
        run.before_step()
        for index, (algorithm, weights) in enumerate(state.trained):
            if index == 4 and len(state.sizes) == 4 and kf.rank() == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            take_step(algorithm, weights)
        clock[0] += 1.3 if kf.size() == 4 else 1
        run.after_step()
        state.commit()
        time.sleep(0.1)
    raise AssertionError(f"no change after {state.sizes}")


def elastic_rank(folder):
    follow_throughput(make_state(folder))


@kf.elastic.run
def resume(state):
    assert state.sizes == [2, 3, 4, 3, 2]
    # An exchange that DiLoCo saved holds the old ranks' progress, and moves the mean as it ends.
    take_step(*state.trained[-2])
    check_steps(state.trained)
    check_that_pairs_exchange(*state.trained[-1])
    jobs.report("resumed", step=state.run.step, synchronous=state.trained[0][1].tolist())


def resumed_rank():
    resume(make_state(os.environ["CHECKPOINTS"]))


def reports(output):
    return [json.loads(line[line.index("{") :]) for line in output.splitlines() if "{" in line]


@pytest.mark.slow
def test_all_algorithms_go_on_through_resizes_a_crash_and_a_checkpoint(tmp_path, monkeypatch):
    done = jobs.launch(elastic_rank, [2], str(tmp_path), flags=[*HOSTS, "-min-np", "2"])
    assert "Traceback" not in done.stderr
    saved, _ = reports(done.stdout)
    monkeypatch.setenv("CHECKPOINTS", str(tmp_path))
    resumed, *_ = reports(fork_ranks(resumed_rank, [0, 0, 1])[2])
    assert resumed["step"] == saved["step"] >= 6
    np.testing.assert_allclose(resumed["synchronous"], np.array(saved["means"][0]) - 3 * RATE)


def scheduled_rank():
    """As KungFu's scripts do it: with no State, and a joiner enters the others' loop."""
    run = policies.PolicyRunner([policies.ScheduledSize("1:2,2:3,1:1")], batch_size=4)
    trained, sizes = [(algorithm, np.zeros(3)) for algorithm in make_algorithms()], []
    run.before_train()
    run.before_epoch()
    while run.step < 7:
        run.before_step()
        for algorithm, weights in trained:
            take_step(algorithm, weights)
        run.after_step()
        assert {algorithm.step for algorithm, _ in trained[:-1]} == {run.step}
        sizes.append(kf.size())
        if kungfu.python.resize()[1]:
            return
    jobs.report("done", sizes=sizes, samples=run.samples)


def test_the_size_follows_a_schedule():
    done = jobs.launch(scheduled_rank, [1], flags=[*HOSTS, "-min-np", "1"])
    assert "Traceback" not in done.stderr
    (report,) = reports(done.stdout)
    assert (report["sizes"], report["samples"]) == ([1, 1, 2, 2, 2, 1, 1], 40)
