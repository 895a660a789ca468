"""Every collective, on every strategy and kind of link, against NumPy."""

import numpy as np
import pytest

from kungfu.collective import STRATEGY_NAMES
from support.groups import each, group
from support.reference import assert_same, reduced, scanned, values

LAYOUTS = [
    (0,),
    (0, 0),
    (0, 1),
    (0, 0, 0),
    (0, 1, 2),
    (0, 1, 0, 2, 1),
    (0, 1, 0, 1, 0, 1),
    (0, 0, 0, 1, 1, 2, 3, 4),
]
# Nothing, an inline payload, one segment and a bit, and past a tile.
LENGTHS = [0, 1, 1001, 70_001]


async def check(comms, call, expected, context):
    for comm, result in zip(comms, await each(comms, call), strict=True):
        wanted = expected(comm.rank)
        if wanted is None:
            assert result is None, context
        else:
            assert_same(result, wanted, f"{context} on rank {comm.rank}")


async def check_every_collective(comms, length, dtype, op, root, context):
    size = len(comms)
    xs = [values(rank, length, dtype, op) for rank in range(size)]
    tables = [values(rank, (size, length // size), dtype, op) for rank in range(size)]
    originals = [x.copy() for x in xs]
    total = reduced(xs, op)
    uneven = [x[: length * rank // size] for rank, x in enumerate(xs)]
    cuts = [
        np.sort(np.random.default_rng(r).integers(0, length + 1, size - 1)) for r in range(size)
    ]
    pieces = [np.split(x, cut) for x, cut in zip(xs, cuts, strict=True)]

    def on_root(value):
        return lambda rank: value if rank == root else None

    def in_place(method, **options):
        return lambda c: getattr(c, method)(y := xs[c.rank].copy(), out=y, **options)

    cases = {
        "all_reduce": (lambda c: c.all_reduce(xs[c.rank], op=op), lambda _: total),
        "all_reduce in place": (in_place("all_reduce", op=op), lambda _: total),
        "reduce": (lambda c: c.reduce(xs[c.rank], op=op, root=root), on_root(total)),
        "reduce in place": (in_place("reduce", op=op, root=root), on_root(total)),
        "scan": (lambda c: c.scan(xs[c.rank], op=op), lambda rank: scanned(xs, rank, op)),
        "exclusive scan in place": (
            in_place("scan", op=op, exclusive=True),
            lambda rank: scanned(xs, rank, op, exclusive=True),
        ),
        "broadcast": (lambda c: c.broadcast(xs[c.rank], root=root), lambda _: xs[root]),
        "broadcast in place": (in_place("broadcast", root=root), lambda _: xs[root]),
        "reduce_scatter": (
            lambda c: c.reduce_scatter(xs[c.rank], op=op),
            lambda rank: np.array_split(total, size)[rank],
        ),
        "all_gather": (lambda c: c.all_gather(xs[c.rank]), lambda _: np.stack(xs)),
        "uneven all_gather": (
            lambda c: c.all_gather(uneven[c.rank], concat=True),
            lambda _: np.concatenate(uneven),
        ),
        "gather": (lambda c: c.gather(xs[c.rank], root=root), on_root(np.stack(xs))),
        "uneven gather": (
            lambda c: c.gather(uneven[c.rank], root=root, concat=True),
            on_root(np.concatenate(uneven)),
        ),
        "scatter": (
            lambda c: c.scatter(tables[root] if c.rank == root else None, root=root),
            lambda rank: tables[root][rank],
        ),
        "all_to_all": (
            lambda c: c.all_to_all(tables[c.rank]),
            lambda rank: np.stack([table[rank] for table in tables]),
        ),
        "uneven all_to_all": (
            lambda c: c.all_to_all(xs[c.rank], splits=[len(piece) for piece in pieces[c.rank]]),
            lambda rank: np.concatenate([row[rank] for row in pieces]),
        ),
    }
    for name, (call, expected) in cases.items():
        await check(comms, call, expected, f"{context}: {name} of {dtype}[{length}]")
    for x, original in zip(xs, originals, strict=True):
        assert_same(x, original, f"{context}: an input changed")


@pytest.mark.parametrize("hosts", LAYOUTS, ids=str)
async def test_every_strategy(hosts):
    size = len(hosts)
    chain = [max(rank - 1, 0) for rank in range(size)]
    async with group(hosts) as comms:
        for turn, strategy in enumerate([*STRATEGY_NAMES, chain]):
            await each(comms, lambda comm: comm.set_strategy(strategy))  # noqa: B023
            for index, length in enumerate(LENGTHS):
                dtype, op = [("float16", "avg"), ("int32", "sum")][(turn + index) % 2]
                root = (turn + index) % size
                await check_every_collective(comms, length, dtype, op, root, strategy)


@pytest.mark.parametrize("hosts", [(0, 0, 0), (0, 1), (0, 1, 1, 2), (0, 1, 1, 0)], ids=str)
@pytest.mark.parametrize("strategy", ["AUTO", "BINARY_TREE"])
@pytest.mark.slow
async def test_arrays_of_several_tiles(hosts, strategy):
    async with group(hosts, strategy=strategy) as comms:
        await check_every_collective(comms, 2_300_003, "float16", "avg", len(hosts) - 1, strategy)
        await check_every_collective(comms, 600_001, "int64", "sum", 0, strategy)


@pytest.mark.parametrize("hosts", [(0, 0, 0), (0, 0, 1, 1, 1)], ids=str)
async def test_unix_sockets_alone(hosts):
    async with group(hosts, shared_memory=False) as comms:
        for length in LENGTHS:
            await check_every_collective(comms, length, "bfloat16", "avg", 1, "no shared memory")


@pytest.mark.parametrize("hosts", [(0, 0, 0), (0, 0, 1)], ids=str)
async def test_arrays_in_shared_memory_give_the_same_bits_as_staged_ones(hosts):
    async with group(hosts) as comms:
        for length in (5, 100_003, 2_300_003):
            xs = [np.random.default_rng(c.rank).normal(size=length).astype("f4") for c in comms]
            staged = await each(comms, lambda c: c.all_reduce(xs[c.rank], op="avg"))  # noqa: B023
            np.testing.assert_allclose(staged[0], np.mean(xs, axis=0), atol=1e-6)
            # Views at different offsets on each rank, then one rank with an ordinary array.
            for ordinary in (None, 1):
                inputs = [c.empty(length + 9)[c.rank : c.rank + length] for c in comms]
                outputs = [c.empty(length) for c in comms]
                if ordinary is not None:
                    inputs[ordinary] = np.empty(length, "f4")
                for shared, x in zip(inputs, xs, strict=True):
                    shared[:] = x
                for outs in (outputs, inputs):
                    await each(
                        comms,
                        lambda c, ins=inputs, outs=outs: c.all_reduce(
                            ins[c.rank], op="avg", out=outs[c.rank]
                        ),
                    )
                    for out in outs:
                        assert_same(out, staged[0])


@pytest.mark.parametrize("hosts", [(0, 0, 0), (0, 1, 1)], ids=str)
async def test_objects_consensus_and_fused_lists(hosts):
    async with group(hosts) as comms:
        objects = [{"rank": rank, "bulk": bytes(rank * 200_000)} for rank in range(3)]
        assert await each(comms, lambda c: c.all_gather_object(objects[c.rank])) == [objects] * 3
        copies = await each(comms, lambda c: c.broadcast_object(objects[c.rank], root=2))
        assert copies == [objects[2]] * 3
        for objs in (objects, [None, "", 2]):
            gathered = await each(comms, lambda c, o=objs: c.gather_object(o[c.rank], root=1))
            assert gathered == [None, objs, None]
            parts = await each(comms, lambda c, o=objs: c.scatter_object(c.rank == 2 and o, root=2))
            assert parts == objs

        assert await each(comms, lambda c: c.consensus(b"same")) == [True] * 3
        for odd in (b"samf", b"same ", np.frombuffer(b"same", "i1"), b""):
            answers = await each(
                comms, lambda c, odd=odd: c.consensus(odd if c.rank == 1 else b"same")
            )
            assert answers == [False] * 3

        kinds = [((3, 2), "float32"), ((), "int64"), ((0,), "float32"), ((90_000,), "float32")]
        lists = [[values(rank, *kind) for kind in kinds] for rank in range(3)]
        expected = [reduced(list(column)) for column in zip(*lists, strict=True)]
        copied = await each(comms, lambda c: c.grouped_all_reduce(lists[c.rank]))
        await each(comms, lambda c: c.grouped_all_reduce(lists[c.rank], out=lists[c.rank]))
        for results in copied + lists:
            for result, wanted in zip(results, expected, strict=True):
                assert_same(result, wanted)
        assert await each(comms, lambda c: c.grouped_all_reduce([])) == [[]] * 3
