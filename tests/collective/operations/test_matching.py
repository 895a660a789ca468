"""How calls pair up across ranks: by order, by name, and not at all."""

import asyncio
import hashlib
import itertools
import random

import numpy as np
import pytest

from kungfu.collective import (
    Action,
    Buffer,
    Collective,
    Communicator,
    MismatchError,
    Plan,
    PlanError,
    Step,
    Tuning,
)
from kungfu.collective.engine import Task
from kungfu.collective.operations import all_reduce
from support.groups import connect_all, each, group, outcomes, routers
from support.reference import assert_same, reduced, values

LAYOUTS = [(0, 0, 0), (0, 1, 2), (0, 0, 1)]


def ones(shape=4, dtype="float32"):
    return np.ones(shape, dtype)


DISAGREEMENTS = [
    (
        lambda c, out: c.all_reduce(ones(), out=out, name="loss"),
        lambda c, out: c.all_reduce(ones(dtype="int32"), name="loss"),
        'all_reduce "loss" does not match across ranks: rank 0 passed float32[4], '
        "rank 2 passed int32[4].\nEvery rank must pass the same dtype, shape and op.",
    ),
    (
        lambda c, out: c.all_reduce(ones((2, 3))),
        lambda c, out: c.all_reduce(ones((3, 2))),
        "rank 0 passed float32[2, 3], rank 2 passed float32[3, 2]",
    ),
    (
        lambda c, out: c.all_reduce(ones(), out=out),
        lambda c, out: c.all_reduce(ones(2_000_000)),
        "rank 0 passed float32[4], rank 2 passed float32[2000000]",
    ),
    (
        lambda c, out: c.all_reduce(ones(), out=out),
        lambda c, out: c.all_reduce(ones(), op="max"),
        'rank 0 passed float32[4] with op="sum", rank 2 passed float32[4] with op="max"',
    ),
    (
        lambda c, out: c.broadcast(ones(), root=0, out=out),
        lambda c, out: c.broadcast(ones(), root=2),
        "rank 0 passed float32[4] with root=0, rank 2 passed float32[4] with root=2",
    ),
    (
        lambda c, out: c.all_reduce(ones(), out=out),
        lambda c, out: c.barrier(),
        "rank 0 called all_reduce, rank 2 called barrier",
    ),
    (
        lambda c, out: c.all_gather(ones((2, 3)), concat=True),
        lambda c, out: c.all_gather(ones((1, 4)), concat=True),
        "rank 0 passed float32[any, 3], rank 2 passed float32[any, 4]",
    ),
    (
        lambda c, out: c.scatter(ones((3, 4)), out=out),
        lambda c, out: c.scatter(ones((3, 4), "int32")),
        "rank 0 passed float32[3, 4], rank 2 passed int32[3, 4]",
    ),
    (
        lambda c, out: c.grouped_all_reduce([ones(4), ones(2)], out=[out, ones(2)]),
        lambda c, out: c.grouped_all_reduce([ones(2), ones(4)]),
        "rank 2 passed 2 arrays (float32[2], float32[4])",
    ),
    (
        lambda c, out: c.scan(ones(), exclusive=True, out=out),
        lambda c, out: c.scan(ones()),
        "rank 0 passed float32[4] with exclusive=True, rank 2 passed float32[4].",
    ),
    (
        lambda c, out: c.gather_object(1),
        lambda c, out: c.gather_object(1, root=2),
        "rank 0 passed an object with root=0, rank 2 passed an object with root=2",
    ),
    (
        lambda c, out: c.scatter_object(root=2),
        lambda c, out: c.split(0),
        "rank 0 called scatter_object, rank 2 called split",
    ),
    (
        lambda c, out: c.set_strategy("RING"),
        lambda c, out: c.set_strategy("STAR"),
        "rank 0 passed RING, rank 2 passed STAR",
    ),
    (
        lambda c, out: c.new_group([0, 1]),
        lambda c, out: c.new_group([1, 2]),
        "rank 0 passed [0, 1], rank 2 passed [1, 2]",
    ),
]


@pytest.mark.parametrize("hosts", LAYOUTS, ids=str)
@pytest.mark.parametrize("strategy", ["AUTO", "RING"])
async def test_a_mismatch_shows_both_sides_writes_nothing_and_leaves_the_group_usable(
    hosts, strategy
):
    async with group(hosts, strategy=strategy) as comms:
        for usual, odd, message in DISAGREEMENTS:
            out = np.full(4, -1, "float32")
            calls = [usual(comms[0], out), usual(comms[1], out), odd(comms[2], out)]
            for error in await asyncio.gather(*calls, return_exceptions=True):
                assert isinstance(error, MismatchError)
                assert message in str(error)
            assert (out == -1).all()
            for total in await each(comms, lambda c: c.all_reduce(c.rank)):
                assert total == 3


async def test_an_out_that_turns_out_not_to_fit_fails_every_rank_at_once():
    async with group((0, 0, 1)) as comms:
        errors = await outcomes(
            comms, lambda c: c.all_gather(ones(2), concat=True, out=ones(5 if c.rank == 1 else 6))
        )
        assert [type(error) for error in errors] == [MismatchError, ValueError, MismatchError]
        assert all("out is float32[5]" in str(error) for error in errors)
        await each(comms, lambda c: c.barrier())


@pytest.mark.parametrize("hosts", [*LAYOUTS, (0, 1, 1, 2, 3, 4)], ids=str)
async def test_named_calls_in_any_order_and_timing_give_the_same_bits(hosts):
    sizes = np.random.default_rng(0).choice([1, 300, 9000, 120_000], 50)
    tensors = [
        [np.random.default_rng([rank, i]).normal(size=n).astype("f4") for i, n in enumerate(sizes)]
        for rank in range(len(hosts))
    ]

    async def submit(comm, seed):
        chance, tasks = random.Random(seed * 100 + comm.rank), {}
        for turn, index in enumerate(chance.sample(range(50), 50)):
            call = comm.all_reduce(tensors[comm.rank][index], name=f"grad/{index}")
            tasks[index] = asyncio.ensure_future(call)
            if turn % 10 == 0:
                # Unnamed calls, and named ones of two requests, pass among them.
                tasks[100 + turn] = asyncio.ensure_future(comm.all_reduce(np.float32(turn)))
            if index % 10 == 0:
                rows = ones(comm.rank + index)
                call = comm.all_gather(rows, concat=True, name=f"rows/{index}")
                tasks[200 + index] = asyncio.ensure_future(call)
            await asyncio.sleep(chance.choice([0, 0, 0.001, 0.003]))
        return [await tasks[index] for index in sorted(tasks)]

    hashes = set()
    async with group(hosts) as comms:
        for seed in range(5):
            for results in await each(comms, lambda c, seed=seed: submit(c, seed)):
                hashes.add(hashlib.sha256(b"".join(r.tobytes() for r in results)).digest())
    assert len(hashes) == 1
    for index in range(50):
        expected = sum(row[index] for row in tensors)
        np.testing.assert_allclose(results[index], expected, atol=1e-5)


async def test_more_unnamed_calls_than_one_ballot_lists():
    async with group((0, 1)) as comms:
        early = [asyncio.ensure_future(comms[0].all_reduce(i)) for i in range(1000)]
        await asyncio.sleep(0.05)
        late = [asyncio.ensure_future(comms[1].all_reduce(i)) for i in range(1000)]
        assert await asyncio.gather(*early, *late) == list(range(0, 2000, 2)) * 2


@pytest.mark.parametrize("form", ["unnamed", "named", "reversed", "dropped"])
async def test_calls_in_flight_add_no_work_to_the_end_of_each(form, monkeypatch):
    count, looks = 600, itertools.count()
    for method in (Task.notice_end, Task.finish_if_ended):
        monkeypatch.setattr(
            Task, method.__name__, lambda task, method=method: (next(looks), method(task))
        )
    names = [str(i) if form in ("named", "reversed") else None for i in range(count)]
    outs, x = np.zeros((count, 1), "float32"), ones(1)
    async with group((0, 1)) as (first, second):
        engine, calls = first._core.engine, []
        for name, out in zip(names, outs, strict=True):
            if form == "dropped":
                Task(engine, all_reduce(engine.layout, x, out=out)).run_in_background()
            else:
                calls.append(asyncio.ensure_future(first.all_reduce(x, out=out, name=name)))
        # Long enough for several of the loop's polls.
        await asyncio.sleep(0.3 * (form == "dropped"))
        for name in reversed(names) if form == "reversed" else names:
            await second.all_reduce(x, name=name)
        await asyncio.gather(*calls)
        while engine.tasks.all:
            await asyncio.sleep(0.01)
    assert (outs == 2).all()
    assert next(looks) < 7 * count


async def test_the_limits_on_names():
    async with group((0, 0)) as (first, second):
        calls = [asyncio.ensure_future(first.all_reduce(i, name=str(i))) for i in range(8191)]
        await asyncio.sleep(0)
        with pytest.raises(ValueError, match='"7" is still in flight'):
            await first.all_reduce(1, name="7")
        calls.append(asyncio.ensure_future(first.all_reduce(8191, name="8191")))
        await asyncio.sleep(0)
        with pytest.raises(ValueError, match="8192 named calls"):
            await first.all_reduce(1, name="one more")
        with pytest.raises(ValueError, match="1000 bytes"):
            await second.barrier(name="x" * 1001)
        await asyncio.gather(*(second.all_reduce(i, name=str(i)) for i in reversed(range(8192))))
        assert await asyncio.gather(*calls) == list(range(0, 16384, 2))
        await each([first, second], lambda c: c.barrier(name="7"))


@pytest.mark.parametrize("hosts", LAYOUTS, ids=str)
@pytest.mark.parametrize("length", [4, 1_500_000])
async def test_a_cancelled_call_still_counts_and_lets_go_of_its_arrays(hosts, length):
    xs = [values(rank, length) for rank in range(3)]
    async with group(hosts) as comms:
        # From before the others have called, to the middle of the transfer.
        for delay in (None, 0, 0.0005, 0.002):
            mine = xs[0].copy()
            call = asyncio.ensure_future(comms[0].all_reduce(mine, out=mine))
            await asyncio.sleep(0)
            others = [c.all_reduce(xs[c.rank]) for c in comms[1:]]
            if delay is not None:
                others = list(map(asyncio.ensure_future, others))
                await asyncio.sleep(delay)
            call.cancel()
            await asyncio.gather(call, return_exceptions=True)
            mine[:] = -1
            for result in await asyncio.gather(*others):
                assert_same(result, reduced(xs))
            assert await each(comms, lambda c: c.all_reduce(c.rank + 1)) == [6] * 3
            assert (mine == -1).all()


async def test_a_call_of_two_requests_that_is_cancelled_fails_on_the_other_ranks():
    async with group((0, 1)) as comms:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(comms[0].all_gather_object("a"), 0.01)
        with pytest.raises(MismatchError, match="rank 0: the call was interrupted"):
            await comms[1].all_gather_object("b")
        assert await each(comms, lambda c: c.all_gather_object(c.rank)) == [[0, 1]] * 2


async def test_subgroups_have_their_own_ranks_and_queue():
    async with group((0, 0, 1, 1)) as comms:
        odd = await each(comms, lambda c: c.new_group([3, 1]))
        near = await each(comms, lambda c: c.new_group([0, 1, 2]))
        assert [g and g.rank for g in odd] == [None, 1, None, 0]
        waiting = asyncio.ensure_future(odd[1].broadcast(1, root=0))
        assert await each(near[:3], lambda g: g.all_reduce(g.rank)) == [3] * 3
        assert await asyncio.gather(waiting, odd[3].broadcast(3, root=0)) == [3, 3]
        await each(near[:3], lambda g: g.close())
        sides = await each(comms, lambda c: c.split([7, -1, 7, 7][c.rank], [1, 0, 1, -5][c.rank]))
        sevens = [3, 0, 2]
        members = await each(comms, lambda c: sides[c.rank].all_gather_object(c.rank))
        assert members == [sevens, [1], sevens, sevens]
        inner = await each(sides, lambda g: g.split(None if g.rank == 0 else 0))
        assert [g and (g.rank, g.size) for g in inner] == [(0, 2), None, (1, 2), None]
        assert await each(inner[::2], lambda g: g.scan(5)) == [5, 10]
        assert await each(comms, lambda c: c.all_reduce(1)) == [4] * 4


async def test_ranks_that_join_with_different_strategies_are_told():
    async with routers((0, 0, 1)) as members:
        addresses = [router.address for router in members]
        for odd in ({"strategy": "RING"}, {"tuning": Tuning(ring_block_bytes=1)}):
            errors = await asyncio.gather(
                *(Communicator.connect(router, addresses) for router in members[:2]),
                Communicator.connect(members[2], addresses, **odd),
                return_exceptions=True,
            )
            assert all("same strategy and tuning" in str(error) for error in errors), errors
        comms = await connect_all(members)
        assert await each(comms, lambda c: c.all_reduce(1)) == [3] * 3
        await each(comms, lambda c: c.close())


async def test_a_users_plans_are_proved_before_they_run():
    def swap(collective, hosts, rank, root, *, keeps_order=True):
        if collective != Collective.ALL_REDUCE:
            return None
        receive = (Action.REDUCE, 0, 1 - rank, Buffer.INPUT, Buffer.SCRATCH, Buffer.INPUT)
        steps = (
            Step(Action.SEND, 0, 1 - rank, Buffer.INPUT),
            Step(*receive, incoming_first=keeps_order and rank == 1),
            Step(Action.COPY, 0, None, Buffer.SCRATCH, Buffer.OUTPUT),
        )
        return Plan(1, steps)

    xs = [values(rank, 3_000_000) for rank in range(2)]
    async with group((0, 1), strategy=swap) as comms:
        for result in await each(comms, lambda c: c.all_reduce(xs[c.rank], op="avg")):
            assert_same(result, reduced(xs, "avg"))
        await each(comms, lambda c: c.set_strategy(lambda *given: swap(*given, keeps_order=False)))
        for error in await outcomes(comms, lambda c: c.all_reduce(xs[c.rank])):
            assert isinstance(error, PlanError)
        await each(comms, lambda c: c.barrier())
