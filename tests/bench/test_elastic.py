"""kungfu-bench --elastic."""

import pytest

from kungfu.bench.errors import BenchError
from kungfu.bench.modes import summarise_pauses
from support.bench import measure


def test_each_kind_of_change_is_timed_and_a_commit_is_one_collective(tmp_path):
    document, table = measure(tmp_path, "--elastic", "-np", "2", "--sizes", "4K", "--rounds", "1")
    rows = {row["contender"]: row for row in document["results"]}
    changes = ["a rank leaves", "a rank joins", "a rank gets SIGKILL"]
    assert [len(rows[name]["round_seconds"]) for name in changes] == [1, 2, 1]
    assert all(row["seconds"] > 0 and name in table for name, row in rows.items())
    assert rows["commit, no change"]["collectives"] == 1


def test_wrong_weights_give_no_times():
    with pytest.raises(BenchError, match="wrong result"):
        summarise_pauses([{"kind": "end", "stage": 4, "is_right": False}], rounds=1, ranks=1)
