"""A long link changes how tiles are scheduled, and must change no bit of any result."""

import itertools
import operator

import numpy as np
import pytest

from kungfu.collective import Collective, Tuning, check_strategy
from kungfu.collective.layout import RankLayout
from kungfu.collective.membership import Membership
from kungfu.collective.operations import ErrorFeedback, Signature
from kungfu.collective.programs import Compiler
from kungfu.collective.strategies import auto_direct, resolve_strategy
from kungfu.native import lib
from kungfu.transport.arrays import resolve_dtype
from support.groups import each, group

_COUNT = 1_000_003


def test_the_plan_is_proved():
    for size in range(2, 10):
        check_strategy(auto_direct, Collective.ALL_REDUCE, tuple(range(size)))


async def call_everything(comm):
    x = np.random.default_rng(comm.rank).standard_normal(_COUNT).astype(np.float32)
    rows, feedback = x[: _COUNT // comm.size * comm.size], ErrorFeedback()
    in_place, zeros = x.copy(), np.copysign(np.float32(0), x)
    return [
        await comm.all_reduce(x),
        await comm.all_reduce(in_place, op="avg", out=in_place),
        await comm.all_reduce(x.astype(np.float16)),
        await comm.all_reduce(zeros, op="max"),
        await comm.all_reduce(x, compression=feedback),
        await comm.all_reduce(x, compression=feedback),
        await comm.reduce(x.astype(np.float16), root=1),
        await comm.broadcast(x, root=2),
        await comm.reduce_scatter(x),
        await comm.all_gather(x),
        await comm.all_to_all(rows),
        await comm.scan(x),
    ]


@pytest.mark.parametrize(
    ("hosts", "shared_memory"),
    [
        ([0, 1, 2, 3], True),
        ([0, 1, 2, 0, 1, 2], True),
        ([0, 1, 1, 2], True),
        ([0, 1, 0, 1], False),
    ],
)
async def test_results_are_those_of_a_short_link(hosts, shared_memory, monkeypatch):
    results, measured = [], set()
    # So that a call of 4 MB has several sets of four tiles.
    sizes = {"_MIB": 1 << 16, "_COMPRESSED_TILE_BYTES": 1 << 18, "SEGMENT_BYTES": 1 << 16}
    for name, value in (sizes | {"window_for": lambda x: measured.add(x) or 1 << 19}).items():
        monkeypatch.setattr(f"kungfu.collective.programs._choice.{name}", value)
    monkeypatch.setattr("kungfu.collective.programs._stages.SEGMENT_BYTES", 1 << 16)
    for round_trip in (0, 0.1):
        # One rank's measurement decides for all.
        own = property(lambda self, seconds=round_trip: seconds * (self.rank == 1))
        monkeypatch.setattr(Membership, "round_trip", own)
        async with group(hosts, shared_memory=shared_memory) as comms:
            arrays = await each(comms, call_everything)
        results.append([x is None or x.tobytes() for of_rank in arrays for x in of_rank])
    assert [i for i, pair in enumerate(zip(*results, strict=True)) if len(set(pair)) > 1] == []
    assert measured == {0.1}


@pytest.mark.parametrize("round_trip", [0, 0.1])
@pytest.mark.parametrize("members", [2, 5, 6, 7, 12])
def test_tiles_in_flight_together_share_no_scratch(members, round_trip):
    hosts = tuple(rank // members for rank in range(2 * members))
    for rank, short in itertools.product(range(members), (0, 64, 128, 192)):
        layout = RankLayout(
            hosts, rank, has_boards=True, is_oversubscribed=False, round_trip=round_trip
        )
        array = resolve_dtype("float32"), (49 * 65536 - short,)  # seven tiles
        signature = Signature("", Collective.ALL_REDUCE, *array, "sum")
        program = Compiler(layout, resolve_strategy("AUTO", 1), Tuning()).program(signature)
        ends = {}
        for stage in program.native.stages[0 : program.native.stage_count]:
            if stage.output == lib.KF_SCRATCH:
                start = stage.output_offset_bytes
                end = start + 4 * stage.exchange.receive[rank].count
                ends[start] = max(end, ends.get(start, 0))
        limits = [*sorted(ends)[1:], program.native.intermediate_bytes]
        assert len(ends) > 1 and all(map(operator.le, map(ends.get, sorted(ends)), limits))
