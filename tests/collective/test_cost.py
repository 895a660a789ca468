import math

import pytest

from kungfu.collective import STRATEGY_NAMES, Action, Buffer, Collective, Plan, PlanError, Step
from kungfu.collective.cost import Network, predict_call, predict_plan
from kungfu.collective.operations import Signature
from kungfu.collective.strategies import auto_medium, resolve_strategy
from kungfu.transport.arrays import resolve_dtype

LATENCY, BANDWIDTH = 50e-6, 1.25e9
LOCAL_LATENCY, LOCAL_BANDWIDTH = 1e-6, 1e10
SEGMENT = 256 * 1024
MIB = 1 << 20
LONG = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(900)]
NETWORK = Network(LATENCY, BANDWIDTH, LOCAL_LATENCY, LOCAL_BANDWIDTH, overhead=0)


def price(strategy, collective, hosts, nbytes, segment=SEGMENT, **changes):
    return predict_plan(strategy, collective, hosts, nbytes, NETWORK._replace(**changes), segment)


def all_reduce_of(nbytes, compression=None):
    array = resolve_dtype("float32"), (nbytes // 4,)
    return Signature("", Collective.ALL_REDUCE, *array, "sum", compression=compression)


@pytest.mark.parametrize("nbytes", [0, 4096, 64 * MIB])
@pytest.mark.parametrize("n", [2, 8, 32])
def test_bandwidth_optimal_plans_match_their_closed_forms(n, nbytes):
    share = (n - 1) / n * nbytes / BANDWIDTH
    for strategy, hops in [("RING", n - 1), ("HALVING_DOUBLING", math.log2(n)), ("CLIQUE", 1)]:
        half = hops * LATENCY + share
        assert price(strategy, "reduce_scatter", range(n), nbytes) == pytest.approx(half)
        assert price(strategy, "all_gather", range(n), nbytes) == pytest.approx(half)
        assert price(strategy, "all_reduce", range(n), nbytes) == pytest.approx(2 * half)
    assert price("AUTO", "all_to_all", range(n), nbytes) == pytest.approx(LATENCY + share)
    for collective in ["gather", "scatter"]:
        assert price("STAR", collective, range(n), nbytes) == pytest.approx(LATENCY + share)
        by_tree = math.log2(n) * LATENCY + share
        assert price("AUTO", collective, range(n), nbytes) == pytest.approx(by_tree)


def test_trees_are_pipelined():
    nbytes = 16 * MIB
    hop = LATENCY + SEGMENT / BANDWIDTH
    rest = (nbytes - SEGMENT) / BANDWIDTH
    assert price("RING", "broadcast", range(8), nbytes) == pytest.approx(7 * hop + rest)
    assert price("RING", "reduce", range(8), nbytes, segment=nbytes) == pytest.approx(
        7 * (LATENCY + nbytes / BANDWIDTH)
    )
    assert price("BINARY_TREE", "broadcast", range(15), nbytes) == pytest.approx(3 * hop + 2 * rest)
    # An inner rank sends to two children and a parent.
    assert price("BINARY_TREE", "all_reduce", range(15), nbytes) == pytest.approx(
        6 * hop + 3 * rest
    )
    assert price("STAR", "all_reduce", range(8), nbytes) == pytest.approx(
        2 * LATENCY + 7 * nbytes / BANDWIDTH
    )


def test_the_ranks_of_a_host_share_its_link():
    hosts, nbytes = "abababab", 64 * MIB
    free = {"latency": 0, "local_latency": 0, "local_bandwidth": math.inf}
    # How often the data crosses the busiest link. In a clique, 4 x 4 pairs trade 2 eighths.
    for strategy, crossings in [("STAR", 4), ("CLIQUE", 4), ("RING", 14 / 8), ("MULTI_STAR", 1)]:
        seconds = price(strategy, "all_reduce", hosts, nbytes, **free)
        assert seconds == pytest.approx(crossings * nbytes / BANDWIDTH), strategy


def test_one_host_never_uses_the_network():
    expected = 6 * LOCAL_LATENCY + 1.5 * MIB / LOCAL_BANDWIDTH
    assert price("RING", "all_reduce", "aaaa", MIB) == pytest.approx(expected)
    for strategy in STRATEGY_NAMES:
        for collective in Collective:
            assert price(strategy, collective, "a", MIB) == 0


def test_the_critical_path_depends_on_the_network():
    parents, hosts = [0, 0, 1, 2, 0], "aaaab"
    assert price(parents, "broadcast", hosts, 0, latency=10, local_latency=1) == 10
    assert price(parents, "broadcast", hosts, 0, latency=2, local_latency=1) == 3


def test_the_medium_plan_wins_on_medium_data_only():
    hosts = range(32)
    for collective in ["all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter"]:
        medium, large = (price(s, collective, hosts, MIB // 4) for s in (auto_medium, "AUTO"))
        assert medium < large / 2
    medium, large = (price(s, "broadcast", hosts, 256 * MIB) for s in (auto_medium, "AUTO"))
    assert large < medium


@pytest.mark.slow
def test_1024_ranks_are_planned_once_for_all_sizes_and_networks():
    calls = []
    ring = resolve_strategy("RING", 1024)

    def counted(*arguments):
        calls.append(arguments)
        return ring.plan(*arguments)

    for nbytes, latency in [(1024, LATENCY), (1024 * MIB, 2 * LATENCY)]:
        seconds = price(counted, "all_gather", range(1024), nbytes, latency=latency)
        assert seconds == pytest.approx(1023 * (latency + nbytes / 1024 / BANDWIDTH))
    assert len(calls) < 2 * 1024


def test_a_call_is_priced_as_it_runs():
    def call(hosts, nbytes, compression=None, **changes):
        return predict_call(all_reduce_of(nbytes, compression), hosts, NETWORK._replace(**changes))

    assert call(range(8), 400) == pytest.approx(3 * (LATENCY + 400 / BANDWIDTH))
    assert call("aaaa", MIB) == pytest.approx(3 * LOCAL_LATENCY + 1.5 * MIB / LOCAL_BANDWIDTH)
    # Three hops of ballots, and two of data to seven peers.
    direct = 5 * LATENCY + 1.75 * MIB / BANDWIDTH
    assert call(range(8), MIB, overhead=1e-5) == pytest.approx(direct + 10 * 1e-5)
    assert call(range(8), MIB, "int8") == pytest.approx(
        5 * LATENCY + 1.75 * MIB / 4 * 260 / 256 / BANDWIDTH
    )
    on_the_wire, on_a_board = 1024 * MIB / BANDWIDTH, 1536 * MIB / LOCAL_BANDWIDTH
    assert on_the_wire < call("aaaabbbb", 1024 * MIB) < on_the_wire + on_a_board / 5


@pytest.mark.parametrize(
    ("hosts", "slots"),
    [
        *[(1, 2), (1, 16), (2, 1), (3, 1), (12, 1), (40, 1), (2, 8), (3, 4), (8, 8)],
        *(pytest.param(*layout, marks=LONG) for layout in [(256, 1), (1024, 1), (128, 8)]),
    ],
)
def test_auto_is_about_the_best_in_the_model(hosts, slots):
    layout = [rank // slots for rank in range(hosts * slots)]
    network = NETWORK._replace(latency=25e-6, overhead=10e-6)
    for nbytes in (4 << shift for shift in range(29)):
        times = [predict_call(all_reduce_of(nbytes), layout, network, s) for s in STRATEGY_NAMES]
        # With too few tiles to overlap, the work on the boards comes on top of the plan's.
        is_exposed = min(hosts, slots) > 1 and MIB // 2 <= nbytes <= 16 * MIB
        assert times[0] <= (1.15 if is_exposed else 1.1) * min(times), nbytes


def test_a_plan_that_cannot_run_has_no_price():
    def only_sends(collective, hosts, rank, root):
        return Plan(1, (Step(Action.SEND, 0, 1 - rank, Buffer.INPUT),))

    with pytest.raises(PlanError, match="no matching receive"):
        price(only_sends, "all_reduce", range(2), MIB)
