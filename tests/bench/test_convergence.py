"""kungfu-bench --convergence."""

import importlib.util

import pytest

from kungfu.bench.errors import BenchUsageError
from kungfu.bench.modes import compare_curves
from kungfu.bench.options import parse_options
from support import require, require_program, require_root
from support.bench import measure


@pytest.mark.slow
def test_every_optimizer_learns_and_sends_what_it_should(tmp_path):
    require_root()
    require_program("tc")
    require(importlib.util.find_spec("torch"), "torch")
    brief = "-np", "2", "--steps", "33", "--limited-links", "10gbit", "--plot", tmp_path / "a.svg"
    document, table = measure(tmp_path, "--convergence", *brief)
    # Between two ranks, each exchange sends one model. All but the first end with a mean.
    for row, models in zip(document["results"], [33, 34, 5, 2, 1.25], strict=True):
        assert models < row["sent_bytes"] / row["bytes"] < 1.15 * models, row["contender"]
        assert row["loss"] < 3.5  # An even guess has 4.85.
        assert f"{row['loss']:.3f}" in table
        assert row["contender"] in (tmp_path / "a.svg").read_text()


def test_the_target_follows_the_baselines_last_loss():
    def curve(*losses):
        return [{"loss": x, "seconds": i, "sent_bytes": 8 * i} for i, x in enumerate(losses, 1)]

    row = compare_curves(curve(3, 2.05, 2.5), baseline=curve(9, 9, 9, 9, 9, 2))
    assert (row["seconds_to_target"], row["excess_loss"], row["times_fewer_bytes"]) == (2, 0.25, 2)
    assert "seconds_to_target" not in compare_curves(curve(2.07), baseline=curve(2))


def test_it_has_limited_links_and_no_other_mode():
    options = parse_options(["--convergence"])
    assert (options.mode, options.np, options.limited_links) == ("convergence", 4, 12.5e6)
    assert parse_options(["--convergence", "--limited-links", "1gbit"]).limited_links == 125e6
    with pytest.raises(BenchUsageError, match="--convergence is not allowed with --train"):
        parse_options(["--convergence", "--train"])
    with pytest.raises(BenchUsageError, match="--steps needs --convergence"):
        parse_options(["--steps", "5"])
