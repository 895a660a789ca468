import functools
import gc
import math
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kungfu.collective import STRATEGY_NAMES, Action, Buffer, Collective, Plan, check_strategy
from kungfu.collective.checker import validate_plan
from kungfu.collective.strategies import auto_medium, number_hosts, resolve_strategy

ALL_REDUCE, REDUCE, BROADCAST, REDUCE_SCATTER, SCATTER, ALL_GATHER, GATHER, ALL_TO_ALL, *_ = (
    Collective
)
ROOTED = {REDUCE, BROADCAST, SCATTER, GATHER}
STRATEGIES = [*(resolve_strategy(name, 1) for name in STRATEGY_NAMES), auto_medium]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=25)


@pytest.fixture(autouse=True)
def no_cycle_collection():
    # Plans hold no cycles, and scanning their millions of tuples would take a fifth of the time.
    gc.disable()
    yield
    gc.enable()


def distinct_plans():
    """Each strategy with each collective, less those that share a function with an earlier one."""
    first_user = {}
    for strategy in STRATEGIES:
        for collective, function in strategy.functions.items():
            first_user.setdefault((function, collective), (strategy, collective))
    return [pytest.param(s, c, id=f"{s.name}-{c}") for s, c in first_user.values()]


def even_hosts(size):
    count = next((count for count in (8, 7, 5, 4, 3, 2) if size % count == 0), size)
    return tuple(rank * count // size for rank in range(size))


def uneven_hosts(size):
    return number_hosts(random.Random(size).choices(range(6), weights=range(1, 7), k=size))


def plans_of(choice, collective, hosts, root=0):
    strategy = resolve_strategy(choice, len(hosts))
    return [strategy.plan(collective, tuple(hosts), rank, root) for rank in range(len(hosts))]


def peers_of(plan, *actions):
    return [step.peer for step in plan.steps if step.action in actions]


def parents_of(choice, collective, hosts, root=0):
    """For each block, who every rank gets the finished block from, or in a reduce sends it to."""
    plans = plans_of(choice, collective, hosts, root)
    trees = [list(range(len(hosts))) for _ in range(plans[0].blocks)]
    for rank, plan in enumerate(plans):
        for step in plan.steps:
            if step.action == (Action.SEND if collective == REDUCE else Action.RECEIVE):
                trees[step.block][rank] = step.peer
    return trees


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "collective"), distinct_plans())
def test_every_plan_is_right_from_1_to_64_ranks(strategy, collective):
    is_quadratic = strategy.plan(collective, (0,) * 8, 0, 0).blocks >= 8
    is_quadratic &= collective not in ROOTED
    for size in range(1, 65):
        layouts = [even_hosts(size), uneven_hosts(size)]
        if is_quadratic and size > 16:
            # Hosts only relabel the ranks of these plans, so the layouts take turns.
            del layouts[size // 2 % 2]
        for hosts in layouts:
            check_strategy(strategy, collective, hosts, random.Random(size).randrange(size))


@pytest.mark.parametrize(("strategy", "collective"), distinct_plans())
def test_spot_checks_at_1024_ranks(strategy, collective):
    hosts = uneven_hosts(1024)
    plans = {rank: strategy.plan(collective, hosts, rank, 700) for rank in (0, 700, 1023)}
    for rank, plan in plans.items():
        validate_plan(collective, plan, 1024, rank, 700)
        assert len(plan.steps) <= 4 * 1024
    if collective in ROOTED or plans[0].blocks < 1024:
        check_strategy(strategy, collective, hosts, 700)


@pytest.mark.parametrize(("name", "size"), [("RING", 1024), ("HALVING_DOUBLING", 1023)])
@pytest.mark.slow
def test_two_blocks_of_a_very_large_all_reduce(name, size):
    # A proof of all four million steps takes a minute, and any subset of blocks is an all_reduce.
    kept = {0: 0, 777: 1}

    def two_blocks(*arguments):
        steps = resolve_strategy(name, size).plan(*arguments).steps
        return Plan(2, tuple(s._replace(block=kept[s.block]) for s in steps if s.block in kept))

    check_strategy(two_blocks, ALL_REDUCE, uneven_hosts(size))


@seeded
@given(st.lists(st.integers(0, 7), min_size=1, max_size=9), st.integers(0, 100))
def test_any_layout_and_root(labels, pick):
    for strategy in STRATEGIES:
        for collective in Collective:
            check_strategy(strategy, collective, labels, pick % len(labels))


@st.composite
def trees(draw):
    ranks = draw(st.permutations(range(draw(st.integers(1, 14)))))
    parents = dict.fromkeys(ranks, ranks[0])
    for position in range(1, len(ranks)):
        parents[ranks[position]] = ranks[draw(st.integers(0, position - 1))]
    return [parents[rank] for rank in sorted(ranks)]


@seeded
@given(trees(), st.integers(0, 100))
def test_any_tree_is_right_and_uses_only_its_own_edges(parents, pick):
    hosts, root = uneven_hosts(len(parents)), pick % len(parents)
    for collective in Collective:
        check_strategy(parents, collective, hosts, root)
    assert parents_of(parents, ALL_REDUCE, hosts) == [parents]
    for collective in (ALL_REDUCE, REDUCE, BROADCAST):
        for rank, plan in enumerate(plans_of(parents, collective, hosts, root)):
            for peer in peers_of(plan, Action.SEND):
                assert parents[rank] == peer or parents[peer] == rank


PAIRS = (0, 0, 1, 1, 2, 2, 3, 3)


@pytest.mark.parametrize(
    ("strategy", "from_rank_0", "from_rank_3"),
    [
        ("STAR", [0, 0, 0, 0, 0, 0, 0, 0], [3, 3, 3, 3, 3, 3, 3, 3]),
        ("CLIQUE", [0, 0, 0, 0, 0, 0, 0, 0], [3, 3, 3, 3, 3, 3, 3, 3]),
        ("RING", [0, 0, 1, 2, 3, 4, 5, 6], [7, 0, 3, 3, 2, 4, 5, 6]),
        ("AUTO", [0, 0, 1, 2, 3, 4, 5, 6], [7, 0, 3, 3, 2, 4, 5, 6]),
        ("BINARY_TREE", [0, 0, 0, 1, 1, 2, 2, 3], [5, 5, 6, 3, 3, 3, 4, 4]),
        ("TREE", [0, 0, 0, 2, 0, 4, 0, 6], [3, 0, 3, 3, 3, 4, 3, 6]),
        ("MULTI_STAR", [0, 0, 0, 2, 0, 4, 0, 6], [3, 0, 3, 3, 3, 4, 3, 6]),
        ("BINARY_TREE_STAR", [0, 0, 0, 2, 0, 4, 2, 6], [4, 0, 3, 3, 3, 4, 3, 6]),
        ("MULTI_BINARY_TREE_STAR", [0, 0, 0, 2, 0, 4, 2, 6], [4, 0, 3, 3, 3, 4, 3, 6]),
        ("HALVING_DOUBLING", [0, 0, 0, 2, 0, 4, 4, 6], [6, 0, 3, 3, 3, 4, 3, 6]),
    ],
)
def test_the_tree_of_each_strategy(strategy, from_rank_0, from_rank_3):
    for collective in (BROADCAST, REDUCE):
        assert parents_of(strategy, collective, PAIRS, 0) == [from_rank_0]
        assert parents_of(strategy, collective, PAIRS, 3) == [from_rank_3]
    if strategy in ("STAR", "BINARY_TREE", "TREE", "BINARY_TREE_STAR"):
        assert parents_of(strategy, ALL_REDUCE, PAIRS) == [from_rank_0]


def test_multi_root_strategies_give_one_block_to_each_graph():
    assert parents_of("CLIQUE", ALL_REDUCE, (0, 0, 1)) == [[0, 0, 0], [1, 1, 1], [2, 2, 2]]
    assert parents_of("MULTI_STAR", ALL_REDUCE, (0, 1, 0, 2, 1)) == [
        [0, 0, 0, 0, 1],
        [1, 1, 0, 1, 1],
        [3, 3, 0, 3, 1],
    ]
    assert parents_of("MULTI_BINARY_TREE_STAR", ALL_REDUCE, (0, 1, 2, 3, 3)) == [
        [0, 0, 0, 1, 3],
        [2, 1, 1, 1, 3],
        [2, 3, 2, 2, 3],
        [3, 3, 0, 3, 3],
    ]


@pytest.mark.parametrize("name", ["MULTI_STAR", "MULTI_BINARY_TREE_STAR"])
def test_steps_stay_linear_when_one_large_host_joins_many_small_ones(name):
    check_strategy(name, ALL_REDUCE, [0] * 20 + list(range(1, 21)))
    lopsided = (0,) * 512 + tuple(range(1, 513))
    assert len(resolve_strategy(name, 1024).plan(ALL_REDUCE, lopsided, 0, 0).steps) <= 12 * 1024


def test_the_ring_visits_the_ranks_of_a_host_consecutively():
    plans = plans_of("RING", ALL_REDUCE, (0, 1, 0, 2, 1, 0))
    assert [set(peers_of(plan, Action.SEND)) for plan in plans] == [{2}, {4}, {5}, {0}, {3}, {1}]


def test_halving_keeps_its_heavy_rounds_within_a_host():
    plan = plans_of("HALVING_DOUBLING", REDUCE_SCATTER, (0, 0, 0, 0, 1, 1, 1, 1))[0]
    assert peers_of(plan, Action.SEND) == [2, 2, 2, 2, 1, 1, 4]


@pytest.mark.parametrize("size", [2, 3, 7, 12, 16])
@pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda strategy: strategy.name)
def test_bandwidth_optimal_plans_move_no_spare_block(strategy, size):
    hosts, root = uneven_hosts(size), size - 1

    def traffic(collective):
        return [
            (len(peers_of(plan, Action.SEND)), len(peers_of(plan, Action.RECEIVE, Action.REDUCE)))
            for plan in plans_of(strategy, collective, hosts, root)
        ]

    for collective in (REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL):
        assert set(traffic(collective)) == {(size - 1, size - 1)}
    assert traffic(GATHER)[root] == (0, size - 1)
    assert traffic(SCATTER)[root] == (size - 1, 0)
    assert max(map(max, traffic(GATHER) + traffic(SCATTER))) == size - 1
    if strategy.name in ("AUTO", "RING", "CLIQUE", "HALVING_DOUBLING", auto_medium.name):
        assert plans_of(strategy, ALL_REDUCE, hosts)[0].blocks == size
        assert set(traffic(ALL_REDUCE)) == {(2 * (size - 1), 2 * (size - 1))}
    if strategy.name in ("AUTO", "RING"):
        assert max(map(max, traffic(BROADCAST) + traffic(REDUCE))) == 1


@pytest.mark.parametrize("hosts", [(0,) * 1000, tuple(range(1024)), uneven_hosts(1000)], ids=len)
def test_auto_talks_to_few_peers(hosts):
    for strategy in (resolve_strategy("AUTO", len(hosts)), auto_medium):
        for collective in set(Collective) - {ALL_TO_ALL}:
            for rank in (0, 1, 512, 999):
                peers = {step.peer for step in strategy.plan(collective, hosts, rank, 0).steps}
                assert len(peers - {None}) <= 2 * math.ceil(math.log2(len(hosts)))


@pytest.mark.parametrize("collective", [ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL])
def test_direct_exchange_gives_no_rank_two_senders_at_once(collective):
    sends = [peers_of(plan, Action.SEND) for plan in plans_of("CLIQUE", collective, range(7))]
    for turn in zip(*sends, strict=True):
        assert set(Counter(turn).values()) == {1}


def test_finished_values_travel_in_the_type_of_the_data():
    for strategy in STRATEGIES:
        for collective in (ALL_REDUCE, BROADCAST, ALL_GATHER, ALL_TO_ALL):
            for plan in plans_of(strategy, collective, PAIRS):
                assert all(
                    s.wire != Buffer.SCRATCH for s in plan.steps if s.action == Action.RECEIVE
                )


def test_names_ignore_case_and_an_unknown_one_lists_them():
    assert resolve_strategy("binary-tree_Star ", 4).name == "BINARY_TREE_STAR"
    assert resolve_strategy(auto_medium, 4) is auto_medium
    with pytest.raises(ValueError, match=f"'RNIG'.*{', '.join(STRATEGY_NAMES)}"):
        resolve_strategy("RNIG", 4)


def test_a_tree_is_named_by_its_parents_in_any_container():
    for parents in ([1, 1, 0], (1, 1, 0), np.array([1, 1, 0], np.int32)):
        assert resolve_strategy(parents, 3).name == "tree [1, 1, 0]"


@pytest.mark.parametrize(
    ("choice", "error", "message"),
    [
        ([0, 0], ValueError, "length 2, but the group has size 3"),
        ([], ValueError, "length 0"),
        (resolve_strategy([0, 0], 2), ValueError, "length 2, but the group has size 3"),
        ([-1, 0, 0], ValueError, "rank 0 the parent -1.*root is its own parent"),
        ([0, 0, 3], ValueError, "rank 2 the parent 3"),
        ([1, 2, 0], ValueError, "no rank is"),
        ([0, 0, 2], ValueError, "both rank 0 and rank 2"),
        ([0, 2, 1], ValueError, "cycle through rank 1"),
        ([0, 0.0, 1], TypeError, "rank 1 the parent 0.0"),
        ({0: 0, 1: 0, 2: 0}, TypeError, "not dict"),
        (b"\0\0\0", TypeError, "not bytes"),
        (None, TypeError, "not NoneType"),
    ],
)
def test_bad_choices_are_explained(choice, error, message):
    with pytest.raises(error, match=message):
        resolve_strategy(choice, 3)


def star_broadcast(collective, hosts, rank, root, otherwise=None):
    if collective != BROADCAST:
        return otherwise
    return resolve_strategy("STAR", len(hosts)).plan(collective, hosts, rank, root)


@pytest.mark.parametrize("otherwise", [None, NotImplemented])
def test_a_function_leaves_what_it_does_not_cover_to_auto(otherwise):
    function = functools.partial(star_broadcast, otherwise=otherwise)
    assert resolve_strategy(function, 8).name == "function star_broadcast"
    for collective in Collective:
        expected = "STAR" if collective == BROADCAST else "AUTO"
        assert plans_of(function, collective, PAIRS) == plans_of(expected, collective, PAIRS)
