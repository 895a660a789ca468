"""`compression="int8"`, against NumPy's exact sums and the documented bound."""

import copy

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

from kungfu.collective import Collective, MismatchError, Tuning, check_strategy
from kungfu.collective.operations import ErrorFeedback
from kungfu.collective.strategies import compressed
from support.groups import each, group, outcomes

NEVER_SMALL = Tuning(local_small_bytes=0, network_small_bytes=0)
LAYOUTS = {
    "one rank each": ([0, 1, 2], True),
    "even": ([0, 1, 0, 1], True),
    "uneven": ([0, 1, 1, 2, 1], True),
    "no shared memory": ([0, 1, 1, 0, 1, 2], False),
}


def gradient(rank, count, dtype="float32"):
    """Its blocks differ in size, so a scale that is used for the wrong block shows."""
    sizes = np.repeat(10.0 ** (np.arange(count // 256 + 1) % 5 - 2), 256)[:count]
    return (np.random.default_rng(rank).standard_normal(count) * sizes).astype(dtype)


def largest_in_block(x):
    finite = np.abs(np.where(np.isfinite(x), x, 0))
    return np.repeat(np.maximum.reduceat(finite, np.arange(0, x.size, 256)), 256)[: x.size]


def exact_sum_and_bound(inputs, hosts):
    wide = np.array(inputs).astype(np.float64)
    with np.errstate(invalid="ignore"):
        sums = [wide[np.equal(hosts, host)].sum(0) for host in set(hosts)]
        total = sum(sums)
    return total, sum(largest_in_block(each) / 250 for each in [*sums, total])


def check(results, inputs, hosts, divisor=1):
    assert len({result.tobytes() for result in results}) == 1
    assert results[0].dtype == inputs[0].dtype
    total, bound = (part / divisor for part in exact_sum_and_bound(inputs, hosts))
    result, finite = results[0].astype(np.float64), np.isfinite(total)
    np.testing.assert_array_equal(result[~finite], total[~finite])
    limits = finfo(inputs[0].dtype)
    bound += np.abs(result) * float(limits.eps) + float(limits.smallest_subnormal) * len(hosts)
    assert np.all(np.abs(result[finite] - total[finite]) <= bound[finite])


def all_reduce(comms, inputs, **options):
    return each(comms, lambda c: c.all_reduce(inputs[c.rank], compression="int8", **options))


def test_the_plan_is_proved():
    for size in range(2, 10):
        check_strategy(compressed, Collective.ALL_REDUCE, tuple(range(size)))


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_results_are_within_the_bound_and_the_same_everywhere(layout):
    hosts, shared_memory = LAYOUTS[layout]
    async with group(hosts, shared_memory=shared_memory, tuning=NEVER_SMALL) as comms:
        for dtype in (np.float32, np.float64, np.float16, bfloat16):
            long = 220_001 if dtype is np.float32 else 9001  # The first has several chunks.
            for count, op in (1, "sum"), (257, "avg"), (1500, "sum"), (long, "avg"):
                inputs = [gradient(comm.rank, count, dtype) for comm in comms]
                if count == 1500:
                    inputs[0][[3, 700, 701]] = np.nan, np.inf, -np.inf
                    inputs[-1][[4, 700, 1499]] = -np.inf, -np.inf, np.inf
                results = await all_reduce(comms, inputs, op=op)
                check(results, inputs, hosts, len(hosts) if op == "avg" else 1)
                await each(
                    zip(comms, inputs, strict=True),
                    lambda pair, op=op: pair[0].all_reduce(
                        pair[1], op=op, out=pair[1], compression="int8"
                    ),
                )
                assert all(x.tobytes() == results[0].tobytes() for x in inputs)

        for dtype in (np.float32, np.float64):
            limits = np.finfo(dtype)
            sizes = np.repeat([0, limits.smallest_subnormal * 900, limits.max / 8], 256)
            random = np.random.default_rng(0)
            inputs = [(random.uniform(-1, 1, sizes.size) * sizes).astype(dtype) for _ in comms]
            results = await all_reduce(comms, inputs)
            check(results, inputs, hosts)
            assert not results[0][:256].any()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
async def test_feedback_keeps_the_total_error_of_many_calls_to_that_of_one(layout, dtype):
    hosts, shared_memory = LAYOUTS[layout]
    async with group(hosts, shared_memory=shared_memory, tuning=NEVER_SMALL) as comms:
        inputs = [gradient(comm.rank, 3000, dtype) / dtype(1000) for comm in comms]
        for x in inputs:
            x[::256] = 1  # The rest would round to 0 or 1 steps, at both roundings.
        feedback = [ErrorFeedback() for _ in comms]

        def step(xs):
            return each(comms, lambda c: c.all_reduce(xs[c.rank], compression=feedback[c.rank]))

        spoilt = copy.deepcopy(inputs)
        spoilt[1][5], spoilt[0][2900] = np.nan, np.inf
        await step(spoilt)
        applied = sum([(await step(inputs))[0].astype(np.float64) for _ in range(40)])
        total, bound = exact_sum_and_bound(inputs, hosts)
        rounding = np.abs(applied) * float(finfo(dtype).eps)
        assert np.all(np.abs(applied - 40 * total) <= 2 * bound + rounding)

        plain = (await all_reduce(comms, inputs))[0]
        assert np.any(40 * np.abs(plain.astype(np.float64) - total) > 10 * bound)
        feedback[0].clear()
        feedback[1:] = copy.deepcopy(feedback[1:])
        assert (await step(inputs))[0].tobytes() == plain.tobytes()


async def test_strategies_do_not_change_it_and_grouped_calls_round_alike():
    hosts = [0, 0, 1, 2]
    async with group(hosts) as comms:
        inputs = [gradient(comm.rank, 100_000) for comm in comms]
        expected = (await all_reduce(comms, inputs))[0]
        assert np.unique(expected[:256]).size < 200
        await each(comms, lambda comm: comm.set_strategy("RING"))
        assert (await all_reduce(comms, inputs))[3].tobytes() == expected.tobytes()

        def grouped(comm):
            x = inputs[comm.rank]
            return comm.grouped_all_reduce([x[:77], np.ones(3), x[77:]], compression="int8")

        first, ones, second = (await each(comms, grouped))[2]
        assert np.concatenate([first, second]).tobytes() == expected.tobytes()
        assert ones.tolist() == [4, 4, 4]


@pytest.mark.parametrize(
    ("hosts", "count", "shared_memory"),
    [([0, 0, 0], 100_000, True), ([0, 0], 100_000, False), ([0, 1], 1000, True)],
)
async def test_one_host_and_small_calls_are_exact(hosts, count, shared_memory):
    async with group(hosts, shared_memory=shared_memory) as comms:
        inputs = [gradient(comm.rank, count) for comm in comms]
        plain = await each(comms, lambda comm: comm.all_reduce(inputs[comm.rank]))
        assert (await all_reduce(comms, inputs))[1].tobytes() == plain[0].tobytes()


async def test_mistakes_are_refused():
    async with group([0, 1]) as comms:
        x = np.ones(4, np.float32)
        choices = ["int8", None]
        for error in await outcomes(comms, lambda c: c.all_reduce(x, compression=choices[c.rank])):
            assert isinstance(error, MismatchError)
            assert 'rank 0 passed float32[4] with op="sum" and compression="int8"' in str(error)
            assert "same dtype, shape and compression" in str(error)
        tunings = [Tuning(), NEVER_SMALL]  # Only one rank would round.
        for error in await outcomes(
            comms, lambda c: c.set_strategy("RING", tuning=tunings[c.rank])
        ):
            assert isinstance(error, MismatchError) and "RING tuned to" in str(error)
        for value in ("fp16", True, x):
            with pytest.raises(ValueError, match='must be None or "int8"'):
                await comms[0].all_reduce(x, compression=value)
        with pytest.raises(ValueError, match='not op="max"'):
            await comms[0].all_reduce(x, op="max", compression="int8")
        with pytest.raises(TypeError, match="not defined for dtype int64"):
            await comms[0].grouped_all_reduce([x, np.arange(3)], compression="int8")
        empty = await all_reduce(comms, [x[:0], x[:0]])
        assert empty[0].shape == (0,)
