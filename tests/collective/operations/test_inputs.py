"""Awkward arrays and wrong arguments, through whole collectives."""

import ml_dtypes
import numpy as np
import pytest
import torch

from support.groups import each, group
from support.reference import assert_same, reduced, values

VIEWS = {
    "step 2": lambda a: a[::2, ::2],
    "columns": lambda a: a[:4, 1:5],
    "transpose": lambda a: a[:4, :4].T,
    "reversed": lambda a: a[3::-1, 3::-1],
}


@pytest.fixture(params=[(0, 0), (0, 1)], ids=["one host", "two hosts"])
async def pair(request):
    async with group(request.param) as comms:
        yield comms


def calls_on(rank, out=None):
    return {
        "all_reduce": lambda c, x: c.all_reduce(x, out=out),
        "reduce": lambda c, x: c.reduce(x, root=rank, out=out),
        "broadcast": lambda c, x: c.broadcast(x, root=1 - rank, out=out),
        "all_to_all": lambda c, x: c.all_to_all(x, out=out),
        "scan": lambda c, x: c.scan(x, op="prod", exclusive=True, out=out),
    }


async def test_strided_views_act_like_their_copies(pair):
    others = {
        "all_gather": lambda c, x: c.all_gather(x),
        "gather": lambda c, x: c.gather(x),
        "reduce_scatter": lambda c, x: c.reduce_scatter(x),
        "scatter": lambda c, x: c.scatter(x[:2]),
        "grouped": lambda c, x: c.grouped_all_reduce([x]),
    }
    for label, view in VIEWS.items():
        # C order on one rank, and Fortran order on the other.
        whole = [values(0, (8, 8)), np.asfortranarray(values(1, (8, 8)))]
        for name, call in (calls_on(0) | others).items():
            plain = await each(pair, lambda c: call(c, view(whole[c.rank]).copy()))  # noqa: B023
            strided = await each(pair, lambda c: call(c, view(whole[c.rank])))  # noqa: B023
            np.testing.assert_equal(strided, plain, f"{name} of {label}")
            if name in calls_on(0):
                mine, expected = whole[0].copy(), whole[0].copy()
                view(expected)[...] = plain[0]
                x = view(mine)
                in_place = calls_on(0, out=x)[name]
                await each(pair, lambda c: call(c, view(whole[1])) if c.rank else in_place(c, x))  # noqa: B023
                assert_same(mine, expected, f"{name} in place through {label}")


async def test_an_output_may_overlap_its_input(pair):
    length = 300_000
    xs = [values(rank, length) for rank in range(2)]
    shifted = [np.append(x, np.float32(0)) for x in xs]
    await each(pair, lambda c: c.all_reduce(shifted[c.rank][:-1], out=shifted[c.rank][1:]))
    assert_same(shifted[1][1:], reduced(xs))
    tables = [np.stack([x, x]) for x in xs]
    await each(pair, lambda c: c.all_gather(tables[c.rank][0], out=tables[c.rank]))
    assert_same(tables[1], np.stack(xs))


@pytest.mark.parametrize("hosts", [(0, 0, 0), (0, 1, 2)], ids=str)
async def test_empty_and_scalar_arrays(hosts):
    async with group(hosts) as comms:
        for shape in [(1, 0, 2), (0,), (), (1,)]:
            xs = [values(rank, shape) for rank in range(3)]
            expected = {
                "all_reduce": reduced(xs),
                "reduce": reduced(xs),
                "broadcast": xs[0],
                "scan": xs[0],
                "all_gather": np.stack(xs),
                "gather": np.stack(xs),
            }
            if shape:
                expected["reduce_scatter"] = np.array_split(reduced(xs), 3)[0]
            for name, wanted in expected.items():
                results = await each(comms, lambda c: getattr(c, name)(xs[c.rank]))  # noqa: B023
                assert_same(results[0], wanted, f"{name} of {shape}")
            parts = await each(comms, lambda c: c.scatter(np.stack(xs)))  # noqa: B023
            assert_same(parts[2], xs[2])
        rows = [values(rank, (count, 2)) for rank, count in enumerate([0, 2, 1])]
        for joined in await each(comms, lambda c: c.all_gather(rows[c.rank], concat=True)):
            assert_same(joined, np.concatenate(rows))
        for name in ("reduce_scatter", "all_to_all", "scatter"):
            with pytest.raises(ValueError, match="a scalar has none"):
                await getattr(comms[0], name)(np.float32(1))


async def test_tensors_of_every_type_come_back_as_tensors(pair):
    for dtype in (torch.bool, torch.int64, torch.float16, torch.bfloat16, torch.complex64):
        xs = [torch.arange(r, r + 6).reshape(2, 3).to(dtype).T for r in range(2)]
        expected = {"broadcast": xs[0], "all_gather": torch.stack(xs), "all_reduce": xs[0] + xs[1]}
        for name, wanted in expected.items():
            for result in await each(pair, lambda c: getattr(c, name)(xs[c.rank])):  # noqa: B023
                assert result.dtype == dtype
                assert torch.equal(result, wanted), name
        first, second = await each(pair, lambda c: c.scan(xs[c.rank], op="prod", exclusive=True))  # noqa: B023
        assert torch.equal(first, torch.ones_like(xs[0])) and torch.equal(second, xs[0])
    mixed = [torch.ones(3, dtype=torch.bfloat16), np.ones(3, ml_dtypes.bfloat16)]
    first, second = await each(pair, lambda c: c.all_reduce(mixed[c.rank]))
    assert first.tolist() == second.tolist() == [2, 2, 2]


async def test_any_fixed_size_type_moves_bit_for_bit(pair):
    for dtype in ("U3", "datetime64[s]", [("a", "i1"), ("b", "f8")], "float32"):
        raw = np.random.default_rng(0).bytes(np.dtype(dtype).itemsize * 10)
        x = np.frombuffer(raw, dtype)
        results = await each(pair, lambda c, x=x: c.broadcast(np.zeros_like(x) if c.rank else x))
        assert results[1].tobytes() == raw
        parts = await each(pair, lambda c, x=x: c.scatter(None if c.rank else x.reshape(2, 5)))
        assert parts[1].dtype == dtype
        assert parts[1].tobytes() == x[5:].tobytes()


@pytest.mark.parametrize("hosts", [(0, 0, 0, 0), (0, 1, 2, 3), (0, 0, 0, 1)], ids=str)
async def test_a_half_precision_average_neither_overflows_nor_vanishes(hosts):
    async with group(hosts) as comms:
        for repeats in (1, 200_000):
            x = np.tile(np.array([30000, 2**-24], "float16"), repeats)
            for result in await each(comms, lambda c, x=x: c.all_reduce(x, op="avg")):
                assert_same(result, x)


async def test_wrong_arguments_are_refused_before_anything_is_sent(pair):
    comm, x = pair[0], np.ones(4, "float32")
    for call, error, message in [
        (lambda: comm.all_reduce(x, op="mean"), ValueError, "'sum', 'avg'.*not 'mean'"),
        (lambda: comm.all_reduce(np.ones(2, "i4"), op="avg"), TypeError, '"avg".*int32'),
        (lambda: comm.all_reduce(np.array(["a"]), op="max"), TypeError, '"max".*U1'),
        (lambda: comm.all_reduce(x, out=np.ones(5, "f4")), ValueError, r"float32\[5\]"),
        (lambda: comm.all_reduce(x, out=np.ones(4)), TypeError, r"float64\[4\]"),
        (lambda: comm.all_reduce(None), TypeError, "None"),
        (lambda: comm.all_reduce(x, name=3), TypeError, "name must be"),
        (lambda: comm.all_reduce(x, timeout=-1), ValueError, "timeout"),
        (lambda: comm.broadcast(x, root=2), ValueError, "from 0 to 1"),
        (lambda: comm.scatter(x), ValueError, "each of 2 ranks"),
        (lambda: comm.all_to_all(x[:3]), ValueError, "splits="),
        (lambda: comm.all_to_all(x, splits=[1, 2]), ValueError, "4 in all"),
        (lambda: comm.all_to_all(x, splits=[2.0, 2.0]), TypeError, "integers"),
        (lambda: comm.grouped_all_reduce(x), TypeError, "a list"),
        (lambda: comm.new_group([0, 0]), ValueError, "each once"),
        (lambda: comm.scan(np.ones(2, "i4"), op="avg"), TypeError, '"avg".*int32'),
        (lambda: comm.scan(x, exclusive="no"), TypeError, "True or False"),
        (lambda: comm.split("red"), TypeError, "color must be an integer or None"),
        (lambda: comm.split(0, None), TypeError, "key must be an integer"),
        (lambda: comm.split(2**63), ValueError, "64-bit"),
        (lambda: comm.gather_object(1, root=2), ValueError, "from 0 to 1"),
        (lambda: comm.gather_object(n for n in x), TypeError, "cannot pickle"),
        (lambda: comm.scatter_object([1, (n for n in x)]), TypeError, "cannot pickle"),
        (lambda: comm.scatter_object([1]), ValueError, "each of 2 ranks, but got 1"),
        (lambda: comm.scatter_object("ab"), TypeError, "a list at the root"),
        (lambda: comm.set_strategy("SPIRAL"), ValueError, "RING"),
    ]:
        with pytest.raises(error, match=message):
            await call()
    assert await each(pair, lambda c: c.all_reduce(1)) == [2, 2]
