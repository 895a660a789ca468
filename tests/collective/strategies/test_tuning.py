"""Tuning files, and that thresholds change the path but not the result."""

import numpy as np
import pytest

from kungfu.collective import Tuning
from support.groups import each, group
from support.reference import assert_same, reduced, values

# As the first release wrote it. Every later one must read it.
VERSION_1 = """{
  "format": "kungfu-tuning",
  "version": 1,
  "thresholds": {"local_small_bytes": 1, "network_small_bytes": 2, "ring_block_bytes": 3}
}
"""
ITS_TUNING = Tuning(local_small_bytes=1, network_small_bytes=2, ring_block_bytes=3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_version_1_loads_as_people_save_it(tmp_path, encoding, newline):
    (path := tmp_path / "tuning.json").write_text(VERSION_1, encoding, newline=newline)
    assert Tuning.load(path) == ITS_TUNING


def test_what_is_saved_loads(tmp_path):
    tuning = Tuning(ring_block_bytes=3, strategies=[["all_reduce", 8, 64, "STAR"]])
    tuning.save(path := tmp_path / "tuning.json")
    assert Tuning.load(path) == tuning
    assert list(tmp_path.iterdir()) == [path]


async def test_a_range_of_sizes_gets_the_strategy_that_is_named_for_it():
    xs = np.random.default_rng(0).standard_normal((5, 4000)).astype("f4")

    async def sums(comm, *choice, **options):
        await comm.set_strategy(*choice, **options)
        return [(await comm.all_reduce(xs[comm.rank, :n])).tobytes() for n in (999, 1000, 4000)]

    tuning = Tuning(strategies=[("all_reduce", 4000, 15999, "RING")])
    async with group([0] * 5) as comms:
        auto, *_ = await each(comms, lambda comm: sums(comm, "AUTO"))
        ring, *_ = await each(comms, lambda comm: sums(comm, "RING"))
        tuned, *_ = await each(comms, lambda comm: sums(comm, "AUTO", tuning=tuning))
    assert auto[1] != ring[1]
    assert tuned == [auto[0], ring[1], auto[2]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        ("[]", '"format"'),
        (VERSION_1.replace('"version": 1', '"version": 3'), "version 3"),
        (VERSION_1.replace("}\n}", '}, "strategies": [["all_reduce", 0, 9, "RUNG"]]}'), "'RUNG'"),
        (VERSION_1.replace("}\n}", '}, "strategies": 5}'), "must be like"),
        (VERSION_1.replace("ring_block", "ring"), "'ring_bytes' is not one of"),
        (VERSION_1.replace("3}", '"3K"}'), "ring_block_bytes must be a whole number"),
        (" " * 2**21, "larger than 1 MiB"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, cause):
    (path := tmp_path / "tuning.json").write_text(text)
    with pytest.raises(ValueError, match=f"{path}.*{cause}.*kungfu-bench --tune"):
        Tuning.load(path)


@pytest.mark.parametrize("hosts", [(0, 0, 0), (0, 1, 1, 2), (0, 0, 1, 1, 2, 2)], ids=str)
async def test_extreme_thresholds_give_the_same_results(hosts):
    async with group(hosts) as comms:
        for small, ring in [(0, 0), (0, 2**40), (2**40, 0)]:
            tuning = Tuning(
                local_small_bytes=small, network_small_bytes=small, ring_block_bytes=ring
            )
            await each(comms, lambda c, tuning=tuning: c.set_strategy("AUTO", tuning=tuning))
            # The most that can travel inline, and one more.
            for length in (1, 65_536, 65_537):
                xs = [values(comm.rank, length, "float16") for comm in comms]
                for total in await each(comms, lambda c, xs=xs: c.all_reduce(xs[c.rank])):
                    assert_same(total, reduced(xs))
