"""The verdict, on made-up rounds whose right answer is plain."""

import numpy as np
import pytest

from kungfu.bench.reporting import find_verdict, interval, strategies_by_size
from kungfu.collective import Collective, Tuning

NOISE = np.array([1, 2, 1.1, 1.7, 1])  # of the whole machine, so the same for all in a round


def rows_of(sizes):
    case = {"collective": "all_reduce", "op": "sum", "model": None}
    return [
        case
        | {"bytes": size, "case": str(size), "contender": f"kungfu {name}", "strategy": name}
        | {"seconds": np.median(NOISE * times), "round_seconds": list(NOISE * times)}
        for size, strategies in sizes.items()
        for name, times in strategies.items()
    ]


def test_each_range_of_sizes_has_its_best_and_its_ties():
    sizes = {
        4: {"AUTO": 1, "RING": 3, "STAR": 2},
        64: {"AUTO": [1, 1, 9, 1, 1], "RING": 4, "STAR": 3},  # one round is disturbed
        1024: {"AUTO": [1.2, 0.9, 1.1, 1.1, 1.1], "RING": 2, "STAR": 1},  # rounds disagree
        4096: {"AUTO": 1.02, "RING": 1, "STAR": 2},  # they agree on very little
        16384: {"AUTO": 1.1, "RING": 1, "STAR": 2},
        65536: {"AUTO": 1.5, "RING": 1, "STAR": 2},
    }
    verdict = find_verdict(rows_of(sizes), among_strategies=True)
    assert [(each.bytes, each.best, sorted(each.ties)) for each in verdict] == [
        ([4, 64], "AUTO", []),
        ([1024, 4096], "AUTO", ["RING", "STAR"]),
        ([16384, 65536], "RING", []),
    ]
    assert list(verdict[2].ratios) == ["AUTO", "STAR"]
    assert verdict[2].ratios["AUTO"] == pytest.approx((1.1, 1.5))
    tuning = Tuning(strategies=strategies_by_size(verdict))
    chosen = [tuning.strategy_for(Collective.ALL_REDUCE, n) for n in (8192, 8193, 2**17, 2**18)]
    assert [each.name for each in chosen] == ["AUTO", "RING", "RING", "AUTO"]


def test_a_tie_among_libraries_names_the_lowest_median():
    rows = rows_of({4: {"A": 1, "B": 2}, 64: {"A": [2, 0.5, 2, 0.5, 2], "B": 1}})
    assert [(r.best, r.ties) for r in find_verdict(rows, among_strategies=False)] == [
        ("kungfu A", []),
        ("kungfu B", ["kungfu A"]),
    ]


def test_too_few_rounds_decide_nothing():
    rows = rows_of({4: {"AUTO": 9, "RING": 1}})
    for row in rows:
        del row["round_seconds"][4:]
    assert [(r.best, r.ties) for r in find_verdict(rows, among_strategies=True)] == [
        ("AUTO", ["RING"])
    ]


@pytest.mark.parametrize("rounds", [5, 8, 15, 100])
def test_the_interval_holds_the_median_nine_times_in_ten(rounds):
    trials = np.random.default_rng(0).lognormal(size=(2000, rounds))
    assert 0.89 < np.mean([low < 1 < high for low, high in map(interval, trials)]) < 0.99
