"""The monitors, on problems and traffic whose true values are known."""

import itertools
import math
import time

import numpy as np
import pytest

import kungfu as kf
from kungfu import monitors
from kungfu.algorithms import SynchronousSGD
from support.checks import each_check, run_checks
from support.forking import fork_ranks


def assert_noise_scale(batches):
    """A sample's gradient is 0.5 in each of 200 places, plus noise of variance 16: 16 / 0.25."""
    batch, random = batches[kf.rank()], np.random.default_rng(kf.rank())
    monitor = monitors.GradientNoiseScale(batch, alpha=0.95)
    algorithm = SynchronousSGD([monitor])
    for _ in range(60):
        algorithm.before_step(None, random.normal(0.5, 4, (batch, 200)).mean(0, np.float32))
        algorithm.after_step(None)
    assert monitor.value == pytest.approx(64, rel=0.15)
    assert kf.consensus(monitor.value)

    resumed = SynchronousSGD([monitors.GradientNoiseScale(batch, alpha=0.95)])
    resumed.load_state_dict(algorithm.state_dict())
    value, gradient = monitor.value, random.normal(size=200)
    for each in (algorithm, resumed):
        each.before_step(None, np.full(200, np.inf if kf.rank() else 1.0))
        assert each.monitors[0].value == value
        each.before_step(None, gradient.copy())
    assert resumed.monitors[0].value == monitor.value != value


def check_variance():
    everyones = np.random.default_rng(0).normal(size=(kf.size(), 7))
    monitor = monitors.GradientVariance(interval=2, sizes=[3, 4])
    values = [monitor.update(everyones[kf.rank()], everyones.mean(0)) for _ in range(3)]
    expected = sum(np.linalg.norm(part) for part in np.split(everyones.var(0), [3]))
    assert values == [pytest.approx(expected), None, pytest.approx(expected)]


def check_throughput():
    throughput = monitors.Throughput()
    for slow_ranks, has_dropped in [(0, False), (2, False), (3, True)]:
        throughput.add(60, 1)
        throughput.add(40, 1.5 if kf.rank() < slow_ranks else 0)
        assert throughput.end_period() == (40 if kf.rank() < slow_ranks else 100)
        assert throughput.has_dropped() == has_dropped


def check_links():
    rank = kf.rank()
    latencies = monitors.peer_latencies()
    assert [0 < each < math.inf for each in latencies] == [peer != rank for peer in range(4)]
    places = np.array([0, 30, 10, 20])
    assert monitors.minimum_spanning_tree(abs(places - places[rank])) == [0, 3, 0, 2]
    kf.set_strategy(monitors.minimum_spanning_tree())
    assert kf.all_reduce(np.ones(50_000))[0] == 4


def bytes_sent(call):
    """The least and the most that the rates can stand for."""
    first = time.monotonic()
    monitors.egress_rates()
    second = time.monotonic()
    call()
    third = time.monotonic()
    rates = monitors.egress_rates()
    return rates * (third - second), rates * (time.monotonic() - first)


def check_egress():
    """Over shared memory and TCP, in messages and on the lanes of a collective."""
    rank, data = kf.rank(), np.ones(1 << 18)
    kf.set_strategy([0, 0, 0, 0])
    star = [0, 1, 1, 1] if rank == 0 else [1, 0, 0, 0]
    for call, arrays in [
        (lambda: kf.sendrecv(data, (rank + 1) % 4, (rank - 1) % 4), np.eye(4)[(rank + 1) % 4]),
        (lambda: kf.all_reduce(data), np.array(star)),
    ]:
        least, most = bytes_sent(call)
        assert (least <= arrays * data.nbytes + 20_000).all()
        assert (most >= arrays * data.nbytes).all()


def check_noise_scale():
    assert_noise_scale([16] * 4)
    assert_noise_scale([4, 8, 16, 32])


def run_on_a_rank(checks):
    run_checks(globals(), checks)
    kf.barrier()


@each_check(__file__)
def test_the_monitors_find_known_values(checks):
    fork_ranks(run_on_a_rank, [0, 0, 1, 1], arguments=[checks])


def spanning_rank():
    def is_tree(parents):
        reached = np.arange(5)
        for _ in range(4):
            reached = np.take(parents, reached)
        return not reached.any()

    trees = list(filter(is_tree, itertools.product([0], *[range(5)] * 4)))
    for seed in range(10):
        costs = np.random.default_rng(seed).random((5, 5))
        cheapest = min(trees, key=lambda tree: (costs + costs.T)[range(5), tree].sum())
        assert monitors.minimum_spanning_tree(costs[kf.rank()]) == list(cheapest)
    assert is_tree(monitors.minimum_spanning_tree(np.full(5, math.inf)))


def test_the_spanning_tree_is_the_cheapest_of_all_trees():
    fork_ranks(spanning_rank, [0] * 5)
