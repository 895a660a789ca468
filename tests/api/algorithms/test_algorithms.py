"""Each algorithm against a simulation of its equations."""

import os
from functools import partial

import numpy as np
import pytest

import kungfu as kf
from kungfu import algorithms
from kungfu.algorithms import DecentralizedSGD, DiLoCo, PairAveraging, StochasticGradientPush
from kungfu.algorithms._graphs import GRAPHS, offsets_at
from support import simulation
from support.checks import each_check, run_checks
from support.forking import fork_ranks
from support.simulation import RATE, STEPS, start


def take_step(algorithm, weights, step):
    gradient = simulation.own_gradient(weights, step, kf.rank(), kf.size())
    algorithm.before_step(weights, gradient)
    weights -= RATE * gradient
    algorithm.after_step(weights)


def train(algorithm, weights=None, steps=range(STEPS)):
    weights = start(kf.size())[kf.rank()] if weights is None else weights
    for step in steps:
        take_step(algorithm, weights, step)
    return weights


def check(make, expected, mean=None):
    algorithm = make()
    weights = train(algorithm)
    np.testing.assert_allclose(weights, expected[kf.rank()], atol=1e-12)

    first, second = make(), make()
    resumed = train(first, steps=range(5))
    second.load_state_dict(first.state_dict())
    assert train(second, resumed, range(5, STEPS)).tolist() == weights.tolist()
    mean = expected.mean(0) if mean is None else mean
    np.testing.assert_allclose(algorithm.average(weights), mean, atol=1e-12)
    algorithm.synchronize(weights)
    np.testing.assert_allclose(algorithm.average(weights), mean, atol=1e-12)
    assert kf.consensus(weights)


def check_gossip():
    def gossip(kind, nodes, offsets, *graph, **options):
        expected = simulation.push_sum(nodes, offsets, options.get("overlap", 0))
        check(lambda: kind(*graph, **options), *expected)

    push, ranks, hosts = StochasticGradientPush, [0, 1, 2, 3, 4], [0, 0, 1, 1, 2]
    gossip(push, ranks, [[1], [2], [4]])
    gossip(push, ranks, [[1], [2], [4]], overlap=1)
    gossip(push, ranks, [[1, 2], [3, 1]], peers_per_step=2, overlap=3)
    gossip(push, ranks, [[1], [-1], [3], [-3]], "directed_linear")
    gossip(push, hosts, [[1], [2]], within_hosts=True)
    gossip(push, hosts, [[1], [2]], within_hosts=True, overlap=2)
    gossip(DecentralizedSGD, ranks, [[1, -1]])
    gossip(DecentralizedSGD, ranks, [[1, -1], [2, -2], [4, -4]], "n_peer_exponential", overlap=1)


def check_scripted_pairs():
    rank, n = kf.rank(), kf.size()

    def make():
        return PairAveraging(
            prefetch=False, choose_peer=lambda t: simulation.scripted_peer(rank, t, n)
        )

    algorithm, weights = make(), start(n)[rank]
    for step in range(STEPS):
        for turn in range(n):
            if turn == rank:
                take_step(algorithm, weights, step)
            kf.barrier()
    np.testing.assert_allclose(weights, simulation.pairs(n)[rank], atol=1e-12)
    assert algorithm.exchanges == STEPS - 1
    resumed = make()
    resumed.load_state_dict(algorithm.state_dict())
    assert resumed.step == STEPS


def check_mismatches():
    with pytest.raises(kf.MismatchError, match=r"same algorithm: rank . has LocalSGD\(period="):
        train(algorithms.LocalSGD(2 + kf.rank()))
    with pytest.raises(kf.MismatchError, match="models of different sizes"):
        StochasticGradientPush().after_step(np.zeros(1 + kf.rank()))
    with pytest.raises(ValueError, match=r"must be flat, but has shape \(2, 2\)"):
        algorithms.SynchronousAveraging().before_step(np.zeros((2, 2)))
    with pytest.raises(TypeError, match="gradients must be a NumPy array"):
        algorithms.SynchronousSGD().before_step(np.zeros(2))


def check_synchronous_sgd():
    check(algorithms.SynchronousSGD, simulation.synchronous(kf.size()))


def check_model_averaging():
    check(lambda: algorithms.SynchronousAveraging(0.3), simulation.adaptive(kf.size(), 0.3))


def check_adaptive_sgd():
    check(lambda: algorithms.AdaptiveSGD(6, 0.2), simulation.adaptive(kf.size(), 0.2, 6))


def check_local_sgd():
    check(lambda: algorithms.LocalSGD(4), simulation.local(kf.size(), 4))


def check_diloco():
    for period, starts, overlap in [
        (4, {4: [0, 1, 2, 3, 4]}, 0),
        (4, {2: [0, 1], 4: [2, 3, 4]}, 1),
        (5, {5: [0, 1, 2, 3, 4]}, 3),  # An exchange is open where `check` resumes.
        (8, {2: [0], 5: [1, 2], 8: [3, 4]}, 1),
        (6, {1: [], 2: [0], 3: [1], 4: [2], 5: [3], 6: [4]}, 0),
    ]:
        expected = simulation.Diloco(kf.size(), period, starts, overlap).run(range(STEPS))
        check(partial(DiLoCo, period, fragments=len(starts), overlap=overlap), expected)


def check_that_diloco_feeds_back_what_int8_rounds_away():
    """Every exchange rounds the same change, so without that the errors would add up."""
    changes = np.random.default_rng(0).uniform(-1, 1, (kf.size(), 50_000)).astype(np.float32)
    algorithm = DiLoCo(2, fragments=2, compression="int8", outer_rate=1, outer_momentum=0)
    weights = np.zeros_like(changes[0])
    for _ in range(60):
        algorithm.before_step(weights)
        weights += changes[kf.rank()]
        algorithm.after_step(weights)
    assert kf.consensus(algorithm.state_dict()["global_weights"])
    assert 1e-3 < abs(algorithm.average(weights) - 60 * changes.mean(0)).max() < 4 / 250


def check_that_diloco_asks_for_weights_only_to_exchange_them_and_keeps_a_state_dict_as_it_was():
    algorithm, needed = DiLoCo(6, fragments=2, overlap=1), []
    weights = train(algorithm, steps=range(1))
    saved = algorithm.state_dict()
    before = saved["global_weights"].tolist()
    for step in range(1, 8):
        assert not algorithm.needs_weights_before
        needed += [(step, algorithm.span_after(5))] * algorithm.needs_weights_after
        take_step(algorithm, weights, step)
    assert needed == [(2, slice(0, 2)), (3, slice(0, 2)), (5, slice(2, 5)), (6, slice(2, 5))]
    assert saved["global_weights"].tolist() == before


def check_that_diloco_refuses_a_nan_another_size_and_states_that_differ():
    algorithm = DiLoCo(2)
    weights = train(algorithm, steps=range(1))
    first = algorithm.state_dict()
    with pytest.raises(FloatingPointError, match="NaN or infinite, by step 2"):
        algorithm.after_step(np.full(5, np.nan) if kf.rank() == 3 else weights)
    with pytest.raises(ValueError, match=r"are float64\[4\], but DiLoCo began with float64\[5\]"):
        algorithm.after_step(weights[:4])
    assert np.isfinite(train(algorithm, weights, range(1, 3))).all()
    if kf.rank() == 3:
        algorithm.load_state_dict(first)
    with pytest.raises(kf.MismatchError, match="global weights differ"):
        take_step(algorithm, weights, 3)


def check_that_diloco_forgets_the_rounding_error_of_weights_that_diverged():
    algorithm = DiLoCo(1, compression="int8")
    weights = np.zeros(50_000, np.float32)
    algorithm.before_step(weights)
    diverged = np.random.default_rng(0).uniform(-1e20, 1e20, weights.size).astype(np.float32)
    diverged[0] = np.nan
    with pytest.raises(FloatingPointError):
        algorithm.after_step(diverged if kf.rank() == 3 else weights)
    algorithm.after_step(weights)
    assert not weights.any()


def run_on_a_rank(checks):
    run_checks(globals(), checks)
    kf.barrier()


@each_check(__file__)
def test_the_algorithms_match_their_equations_and_resume_exactly(checks):
    fork_ranks(run_on_a_rank, [0, 0, 1, 1, 2], arguments=[checks])


def abandoned_rank():
    os.environ["KUNGFU_TIMEOUT"] = "2s"
    algorithm = DiLoCo(2, group=kf.new_group([0, 1], timeout=30))
    weights = train(algorithm, steps=range(1))
    if kf.rank() == 0:
        with pytest.raises(kf.CollectiveTimeoutError):
            take_step(algorithm, weights, 1)
        assert algorithm.state_dict()["exchange"] is None
    kf.barrier(timeout=30)


def test_diloco_can_be_saved_after_an_exchange_has_timed_out():
    fork_ranks(abandoned_rank, [0, 1])


def mix(algorithm, weights, steps):
    for _ in range(steps):
        algorithm.before_step(weights)
        algorithm.after_step(weights)


def conserving_rank():
    rank = kf.rank()
    for n in range(1, 17):
        if not (group := kf.new_group(range(n))):
            continue
        for index, graph in enumerate(GRAPHS):
            options = {"peers_per_step": 1 + (n + index) % 2, "overlap": (n + index) // 2 % 2}
            algorithm, z = StochasticGradientPush(graph, group=group, **options), start(n)[rank]
            mix(algorithm, z, 2)
            state = algorithm.state_dict()
            held = np.append(z, 1) * state["weight"]
            held += sum(np.append(each["numerator"], each["weight"]) for each in state["shares"])
            np.testing.assert_allclose(group.all_reduce(held), [*start(n).sum(0), n], atol=1e-12)
        if n.bit_count() == 1:
            mix(StochasticGradientPush(group=group), z := start(n)[rank], n.bit_length() - 1)
            np.testing.assert_allclose(z, start(n).mean(0), atol=1e-15)
    kf.barrier()


@pytest.mark.slow
def test_push_sum_conserves_mass_and_weight_for_1_to_16_ranks_and_is_exact_for_powers_of_two():
    fork_ranks(conserving_rank, [0] * 16)


@pytest.mark.parametrize("graph", GRAPHS)
def test_every_graph_has_peers_and_reaches_the_mean_at_every_size(graph):
    for n in range(2, 17):
        for peers in (1, 2, 3, 20):
            mixed = np.eye(n)
            for step in range(24):
                offsets = offsets_at(graph, n, peers, step)
                assert 0 < len(set(offsets)) == len(offsets) <= peers
                assert all(0 < offset < n for offset in offsets)
                mixed = np.mean([np.roll(mixed, each, 0) for each in (0, *offsets)], axis=0)
            np.testing.assert_allclose(np.linalg.matrix_power(mixed, 64), 1 / n)


def test_the_graphs_are_those_of_the_paper():
    expected = {
        "n_peer_exponential": [1, 2, 4],
        "directed_exponential": [1, 7, 2, 6, 4, 4],
        "bipartite_exponential": [1, 7, 3, 5, 5, 3],
        "directed_linear": [1, 7, 3, 5, 5, 3, 7, 1],
        "bipartite_linear": [1, 7, 3, 5, 5, 3, 7, 1],
        "ring": [1],
    }
    for graph, peers in expected.items():
        steps = range(2 * len(peers))
        assert [offsets_at(graph, 8, 1, step) for step in steps] == [[each] for each in 2 * peers]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: algorithms.LocalSGD(0), "period must be at least 1"),
        (lambda: algorithms.SynchronousAveraging(float("nan")), "alpha must be finite"),
        (lambda: StochasticGradientPush("star"), "graph must be one of n_peer_exponential"),
        (lambda: StochasticGradientPush(overlap=9), "at most 8 steps"),
        (lambda: DiLoCo(8, fragments=2, overlap=4), "which is 10, not 8"),
        (lambda: DiLoCo(compression="fp8"), 'must be None or "int8"'),
        (lambda: DiLoCo(fragments=0), "fragments must be at least 1"),
        (lambda: DiLoCo(outer_momentum=1), "outer_momentum below 1"),
        (lambda: PairAveraging(choose_peer=1), "function of the step"),
        (lambda: PairAveraging(group=[0, 1]), "new_group"),
        (lambda: PairAveraging().load_state_dict({}), "what its state_dict"),
        (
            lambda: PairAveraging().load_state_dict(algorithms.LocalSGD().state_dict()),
            "saved by LocalSGD",
        ),
        (
            lambda: PairAveraging().load_state_dict(PairAveraging().state_dict() | {"version": 2}),
            "format 2",
        ),
    ],
)
def test_bad_settings_and_states_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
