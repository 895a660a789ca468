"""kungfu-bench --train."""

import importlib.util
import re
import statistics
from collections import Counter

import pytest

from kungfu.bench.errors import BenchError
from kungfu.bench.launching import BenchJob, HostLayout, Library
from kungfu.bench.modes import compare_with_one_process, require_identical_weights, step_times
from kungfu.bench.timing import Contender, Timings
from kungfu.bench.workload import Case
from support import require
from support.bench import BRIEF, measure


@pytest.fixture
def torch():
    require(importlib.util.find_spec("torch"), "torch")


@pytest.mark.slow
def test_every_contender_is_timed_and_ends_with_the_right_weights(tmp_path, torch):
    document, table = measure(tmp_path, "--train", "--parameters", "400K", *BRIEF)
    assert (document["mode"], document["ranks"]) == ("train", 2)
    assert document["settings"]["parameters"] == 24 * (128 * 128 + 128)
    alone, *others = document["results"]
    assert alone["contender"] == "no distribution"
    assert "added_seconds" not in alone
    names = ["DDP on Gloo", "DDP on kungfu", "DistributedOptimizer"]
    for name, row in zip(names, others, strict=True):
        first, second = row["round_seconds"]
        added = [first - alone["round_seconds"][0], second - alone["round_seconds"][1]]
        assert (row["contender"], row["added_seconds"]) == (name, statistics.median(added))
        assert row["steps"] > row["samples"] >= 2
        assert row["deviation"] < 1e-3
        step, _, printed = re.search(rf"{name} +(\S+) ± *\d+% +(\S+) +(\S+)", table).groups()
        shown = [float(figure.replace(",", "")) / 1e3 for figure in (step, printed)]
        assert shown == pytest.approx([row["seconds"], row["added_seconds"]], rel=0.01, abs=1e-7)


@pytest.mark.slow
@pytest.mark.long
def test_a_pipeline_is_timed_beside_gloo_and_ends_with_the_right_weights(tmp_path, torch):
    arguments = "--train", "--pipeline", "1F1B", "--parameters", "100K"
    document, table = measure(tmp_path, *arguments, *BRIEF)
    ours, gloo = document["results"]
    assert ours["ratios"] == {"1F1B on Gloo": (ratio := ours["seconds"] / gloo["seconds"])}
    printed = re.search(r"1F1B on kungfu +\S+ ± *\d+% +\S+ +(\S+)", table)[1]
    assert float(printed) == pytest.approx(ratio, rel=0.01)
    assert all(row["steps"] > 2 and row["deviation"] < 1e-3 for row in (ours, gloo))


@pytest.mark.slow
def test_ranks_that_share_no_gradients_fail_both_checks(torch):
    with pytest.raises(BenchError, match=r"on rank 0: after 9 steps, tensor 0 differs"):
        with BenchJob.running(
            [Library("kungfu", "train alone")], HostLayout(Counter({"127.0.0.1": 2})), 100
        ) as (job,):
            job.ask("building", "build", width=64)
            require_identical_weights(job)
            Contender("kungfu").measure(job, Case("training", "float32", 1, "mlp"), 9)
            with pytest.raises(BenchError, match="ranks 0 and 1 have different weights"):
                require_identical_weights(job)
            compare_with_one_process(job)


def test_added_time_is_taken_within_each_round():
    steps = {"no distribution": [1, 5, 9], "DDP on Gloo": [5, 13, 12], "ours": [2, 8, 10]}
    timings = {name: Timings([[each] for each in rounds]) for name, rounds in steps.items()}
    row = step_times("ours", timings)
    assert (row["seconds"], row["added_seconds"], row["added_over_gloo"]) == (8, 1, 0.25)
    timings["DDP on Gloo"] = timings["no distribution"]
    assert "added_over_gloo" not in step_times("ours", timings)
