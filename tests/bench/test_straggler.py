"""kungfu-bench --train --straggler."""

import importlib.util
import re

import pytest

from kungfu.bench.errors import BenchUsageError
from kungfu.bench.modes import compare_rates
from kungfu.bench.options import parse_options
from support import require
from support.bench import measure


@pytest.mark.slow
@pytest.mark.long
def test_every_contender_runs_with_and_without_the_straggler(tmp_path):
    require(importlib.util.find_spec("torch"), "torch")
    brief = "-np", "2", "--parameters", "100K", "--rounds", "1", "--budget", "1ms"
    document, table = measure(tmp_path, "--train", "--straggler", *brief)
    assert (document["mode"], document["settings"]["steps_per_turn"]) == ("straggler", 8)
    rows = {row["contender"]: row for row in document["results"]}
    assert len(rows) == 5
    for name, row in rows.items():
        # Sleeping alone sets these bounds, however fast or busy the machine is.
        assert row["stragglers_steps_per_second"] < 10
        printed = re.search(rf"{name} +\S+ +\S+ +(\S+)", table)[1]
        assert float(printed) == pytest.approx(100 * row["kept"], rel=0.01)
    assert 0 < rows["pair averaging"]["exchanges_per_step"] <= 1


def test_the_straggler_is_left_out_of_the_rate_that_is_kept():
    def turns(*rounds):
        return [[{"rate": rate} for rate in rates] for rates in rounds]

    row = compare_rates(turns([10, 30, 99], [40, 40, 99]), turns([8, 12, 2], [10, 10, 4]))
    assert (row["round_kept"], row["stragglers_steps_per_second"]) == ([0.5, 0.25], 3)


def test_it_needs_train_and_another_rank():
    assert parse_options(["--train", "--straggler"]).np == 4
    with pytest.raises(BenchUsageError, match="--straggler needs --train"):
        parse_options(["--straggler"])
    with pytest.raises(BenchUsageError, match="--straggler needs -np 2 or more"):
        parse_options(["--train", "--straggler", "-np", "1"])
