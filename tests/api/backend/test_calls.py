"""The torch.distributed backend's calls, against Gloo's in the same job."""

import os
import re
import threading
import time
import warnings
from datetime import timedelta
from functools import cache, partial, reduce

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import kungfu as kf
from support.checks import each_check, run_checks
from support.jobs import launch

ARITHMETIC = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int32, torch.int64]
SIZE = 3
# Older versions of PyTorch have only the second names.
ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@each_check(__file__)
def test_calls_on_two_hosts_beside_gloo_and_kf(checks):
    launch(run_beside_gloo_and_kf, [2, 1], checks, env={"GLOO_SOCKET_IFNAME": "lo"})


def run_beside_gloo_and_kf(checks):
    warnings.simplefilter("ignore", FutureWarning)
    before = kf.all_reduce_async(torch.ones(1))
    dist.init_process_group("kungfu")
    assert (dist.get_backend(), dist.get_rank(), dist.get_world_size()) == ("kungfu", kf.rank(), 3)
    assert dist.group.WORLD.layout.hosts == (0, 0, 1)
    assert gloo_group().name() == "gloo"
    run_checks(globals(), checks)
    dist.barrier()
    assert before.wait().item() == SIZE
    kf.shutdown()
    assert total(1) == SIZE
    world = dist.group.WORLD
    dist.destroy_process_group()
    with pytest.raises(kf.KungFuError, match="destroyed"):
        world.barrier()
    assert not [thread for thread in threading.enumerate() if "kungfu" in thread.name]
    # Rank 0 comes late, so the others reach the store that it had before.
    for _ in range(2):
        dist.init_process_group("kungfu")
        assert total(2, dist.new_group()) == 2 * SIZE
        time.sleep(0.2 * (dist.get_rank() == 0))
        dist.destroy_process_group()
    assert kf.all_reduce(torch.ones(1)).item() == SIZE


@cache
def gloo_group():
    return dist.new_group(backend="gloo")


def total(value, group=None):
    dist.all_reduce(x := torch.tensor(value), group=group)
    return x.item()


def sample(*shape, dtype=torch.float32, seed=0):
    """Small whole numbers, so that no order of summation rounds."""
    generator = torch.Generator().manual_seed(100 * seed + dist.get_rank())
    x = torch.randint(0, 2 if dtype is torch.bool else 6, shape, generator=generator).to(dtype)
    return x + 1j * x.flip(0) if dtype.is_complex else x


def strided(x):
    """The same values with gaps between them, and the axes laid out backwards."""
    order = list(reversed(range(x.dim())))
    spaced = torch.stack([x.permute(order)] * 2, dim=-1)[..., 0]
    return spaced.permute(order)


def same_as_gloo(call, **tolerance):
    """`call(lay_out, **options)` returns its work and its results."""
    try:
        _, expected = call(torch.clone, group=gloo_group())
    except RuntimeError as error:
        # Before 2.13, Gloo lacks some calls. Their forms must then agree with each other.
        is_lacking = re.search("not support|Cannot use|Invalid scalar type", str(error))
        if torch.__version__ >= "2.13" or not is_lacking:
            raise
        _, expected = call(torch.clone)
    for lay_out, async_op in [(torch.clone, False), (strided, True), (strided, False)]:
        work, got = call(lay_out, async_op=async_op)
        if async_op:
            work.wait()
        torch.testing.assert_close(got, expected, **(tolerance or {"rtol": 0, "atol": 0}))


def check_reductions():
    def all_reduce(x, op, lay_out, **options):
        return dist.all_reduce(x := lay_out(x), op, **options), x

    def reduce_to_one(x, op, lay_out, **options):
        return dist.reduce(x := lay_out(x), 1, op, **options), x if dist.get_rank() == 1 else None

    def reduce_scatter(x, op, lay_out, **options):
        out, parts = lay_out(torch.zeros_like(x[0])), [lay_out(row) for row in x]
        return dist.reduce_scatter(out, parts, op, **options), out

    def reduce_scatter_single(x, op, lay_out, **options):
        if "group" in options and torch.__version__ < "2.13":  # Gloo may sum, whatever the op.
            return None, all_reduce(x, op, lay_out, **options)[1].chunk(SIZE)[dist.get_rank()]
        out = lay_out(torch.zeros_like(x[:1]))
        return REDUCE_SCATTER(out, lay_out(x), op, **options), out

    def coalesced(x, op, lay_out, **options):
        xs = [lay_out(x), lay_out(x[0] + 1)]
        return dist.all_reduce_coalesced(xs, op, **options), xs

    pairs = [(dtype, op) for dtype in FLOATS + INTEGERS for op in ARITHMETIC]
    pairs += [(dtype, op) for dtype in [*INTEGERS, torch.bool] for op in BITWISE]
    pairs += [(torch.bool, op) for op in ARITHMETIC] + [(torch.complex64, ReduceOp.SUM)]
    for dtype, op in pairs:
        same_as_gloo(partial(all_reduce, sample(SIZE, 4, 5, dtype=dtype), op))
    for call in (all_reduce, reduce_to_one, reduce_scatter, reduce_scatter_single, coalesced):
        for op in ARITHMETIC + BITWISE:
            same_as_gloo(partial(call, sample(SIZE, 4, 5, dtype=torch.int32), op))
        if call is not coalesced:
            same_as_gloo(partial(call, sample(SIZE, 4, 5), ReduceOp.AVG), rtol=1e-6, atol=0)
    for shape in [(), (0,), (1, 0, 2), (700, 500)]:
        same_as_gloo(partial(all_reduce, sample(*shape), ReduceOp.SUM))

    x = torch.full((2,), 1.0 + dist.get_rank())
    dist.all_reduce(x, dist._make_nccl_premul_sum(0.5))
    assert x.tolist() == [3, 3]
    # As with Gloo, a tensor that autograd has saved may be reduced.
    leaf = torch.ones(2, requires_grad=True)
    loss = (leaf * leaf).sum()
    dist.all_reduce(leaf)
    loss.backward()
    assert leaf.grad.tolist() == [6, 6]
    with torch.inference_mode():
        frozen = strided(torch.ones(2, 3))
    dist.all_reduce(frozen)
    assert frozen.eq(SIZE).all()
    dist.all_reduce(x := torch.ones(()) if dist.get_rank() else torch.ones(1))
    assert x.item() == SIZE


def check_moves():
    rank = dist.get_rank()

    def blanks(x, lay_out):
        return [lay_out(torch.zeros_like(x)) for _ in range(SIZE)]

    def broadcast(x, lay_out, **options):
        return dist.broadcast(x := lay_out(x), 2, **options), x

    def all_gather(x, lay_out, **options):
        return dist.all_gather(out := blanks(x, lay_out), lay_out(x), **options), out

    def all_gather_single(x, lay_out, **options):
        out = lay_out(torch.cat(blanks(x, lay_out)))
        return ALL_GATHER(out, lay_out(x), **options), out

    def all_gather_coalesced(x, lay_out, **options):
        xs = [lay_out(x), lay_out(x[0])]
        out = [[lay_out(torch.zeros_like(each)) for each in xs] for _ in range(SIZE)]
        return dist.all_gather_coalesced(out, xs, **options), out

    def gather(x, lay_out, **options):
        out = blanks(x, lay_out) if rank == 1 else None
        return dist.gather(lay_out(x), out, 1, **options), out

    def scatter(x, lay_out, **options):
        out, parts = lay_out(torch.zeros_like(x[0])), [lay_out(row) for row in x]
        return dist.scatter(out, parts if rank == 2 else None, 2, **options), out

    def all_to_all(x, lay_out, **options):
        out = blanks(x[0], lay_out)
        return dist.all_to_all(out, [lay_out(row) for row in x], **options), out

    def all_to_all_single(x, lay_out, **options):
        out = lay_out(torch.zeros_like(x))
        return dist.all_to_all_single(out, lay_out(x), **options), out

    def uneven(x, lay_out, **options):
        table = torch.tensor([[0, 3, 0], [1, 2, 0], [2, 1, 0]])
        splits = table[:, rank].tolist(), table[rank].tolist()
        out = lay_out(x.new_zeros(sum(splits[0]), *x.shape[1:]))
        return dist.all_to_all_single(out, lay_out(x), *splits, **options), out

    calls = [broadcast, all_gather, all_gather_single, all_gather_coalesced, gather, scatter]
    for call in [*calls, all_to_all, all_to_all_single, uneven]:
        for dtype in (torch.bool, torch.bfloat16, torch.int64):
            same_as_gloo(partial(call, sample(SIZE, 2, 5, dtype=dtype)))
        same_as_gloo(partial(call, sample(SIZE, 200, 300)))
    for call in (broadcast, all_gather, scatter, all_to_all_single):
        same_as_gloo(partial(call, sample(SIZE, 2, dtype=torch.complex64)))
        same_as_gloo(partial(call, sample(SIZE, 0)))

    def in_manager(call, output_rows, input_rows, lay_out, group=None, async_op=False):
        outs = [lay_out(torch.zeros(output_rows, width)) for width in (2, 3)]
        with dist._coalescing_manager(group, async_ops=async_op) as manager:
            for out in outs:
                call(out, lay_out(sample(input_rows, out.shape[1])), group=group)
        return manager, outs

    same_as_gloo(partial(in_manager, ALL_GATHER, 2 * SIZE, 2))
    same_as_gloo(partial(in_manager, REDUCE_SCATTER, 2, 2 * SIZE))

    # Gloo takes only equal sizes here.
    out = [torch.zeros(src + rank) for src in range(SIZE)]
    dist.all_to_all(out, [torch.full((rank + dst,), 10.0 * rank + dst) for dst in range(SIZE)])
    assert [x.tolist() for x in out] == [[10 * src + rank] * (src + rank) for src in range(SIZE)]


def check_uneven_lists():
    rank = dist.get_rank()

    def part(src, dst, count):
        return torch.arange(2 * count).view(count, 2) * (src + 1) + dst

    for counts, lay_out in [([2, 0, 5], strided), ([1, 40_000, 3], torch.clone)]:
        out = [lay_out(part(0, 0, count) * 0) for count in counts]
        dist.all_gather(out, lay_out(part(rank, 0, counts[rank])), async_op=True).wait()
        torch.testing.assert_close(out, [part(src, 0, counts[src]) for src in range(SIZE)])
        for op, fold in [(ReduceOp.SUM, torch.add), (ReduceOp.BXOR, torch.bitwise_xor)]:
            parts = [lay_out(part(rank, dst, counts[dst])) for dst in range(SIZE)]
            out = lay_out(parts[rank] * 0)
            dist.reduce_scatter(out, parts, op, async_op=True).wait()
            assert out.equal(reduce(fold, [part(src, rank, counts[rank]) for src in range(SIZE)]))
            assert all(x.equal(part(rank, dst, counts[dst])) for dst, x in enumerate(parts))

    for counts in ([1, 2, 3 + (rank == 1)], [2, 2, 2 + (rank == 1)]):
        parts = [torch.zeros(count) for count in counts]
        with pytest.raises(kf.MismatchError, match="float32 in parts of"):
            dist.all_gather(parts, parts[rank].clone())
        with pytest.raises(kf.MismatchError, match="float32 in parts of"):
            dist.reduce_scatter(parts[rank].clone(), parts)
    with pytest.raises(ValueError, match=f"entry {rank} of the list to have 9 elements"):
        dist.all_gather(parts, torch.zeros(9))
    with pytest.raises(TypeError, match="avg"):
        dist.reduce_scatter(part(0, 0, rank), [part(0, 0, n) for n in range(SIZE)], ReduceOp.AVG)
    assert total(1) == SIZE


def check_what_gloo_leaves_to_chance():
    rank = dist.get_rank()
    dist.all_reduce(flags := torch.tensor([True, rank == 1, False]))
    assert flags.view(torch.uint8).tolist() == [1, 1, 0]
    for op in (ReduceOp.MIN, ReduceOp.MAX):
        dist.all_reduce(x := torch.where(torch.arange(SIZE + 1) == rank, torch.nan, 1.0), op)
        assert x.isnan().tolist() == [True] * SIZE + [False]


def check_calls_of_newer_versions():
    rank, world = dist.get_rank(), dist.group.WORLD
    out, x = strided(torch.zeros(SIZE, 2)), torch.tensor([rank, 10.0 + rank])
    if hasattr(dist, "gather_single"):
        dist.gather_single(x, out if rank == 1 else None, 1)
    else:
        world.gather_single(out, x, root=1).wait()
    assert rank != 1 or out.tolist() == [[0, 10], [1, 11], [2, 12]]
    world.monitored_barrier(timedelta(seconds=60), wait_all_ranks=True)


def check_sparse():
    def all_reduce(x, lay_out, **options):
        return dist.all_reduce(x := x.clone(), **options), x

    rows = [[0, 4, 4], [], [4, 2]][dist.get_rank()]
    indices = torch.tensor([rows], dtype=torch.int64)
    hybrid = torch.sparse_coo_tensor(indices, sample(len(rows), 2), (6, 2), check_invariants=True)
    for x in (hybrid, sample(4, 5).to_sparse(), torch.zeros(3).to_sparse()):
        same_as_gloo(partial(all_reduce, x))


def check_objects():
    dist.barrier()
    rank = dist.get_rank()
    dist.all_gather_object(gathered := [None] * SIZE, {"rank": "x" * rank})
    assert gathered == [{"rank": "x" * other} for other in range(SIZE)]
    dist.broadcast_object_list(shared := [rank, str(rank)], 1)
    assert shared == [1, "1"]
    dist.gather_object(rank, gathered if rank == 0 else None)
    assert rank != 0 or gathered == [0, 1, 2]
    dist.scatter_object_list(own := [None], ["a", "bb", "ccc"] if rank == 0 else None)
    assert own == [["a", "bb", "ccc"][rank]]
    if rank == 0:
        dist.send_object_list(["hello"], 2)
    elif rank == 2:
        assert dist.recv_object_list(own, 0) == 0 and own == ["hello"]


def check_messages():
    dist.barrier()
    rank = dist.get_rank()
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    ramp = torch.arange(60_000.0).view(200, 300)
    sends = [dist.isend(strided(ramp + 10 * rank + tag), after, tag=tag) for tag in (1, 2, 3)]
    for tag, out in [(3, strided(ramp * 0)), (2, ramp * 0), (1, torch.zeros(60_000))]:
        assert dist.recv(out, before, tag=tag) == before
        assert out.reshape(200, 300).equal(ramp + 10 * before + tag)
    assert all(work.wait() and work.is_completed() for work in sends)

    out = [torch.zeros(2) for _ in range(4)]
    batch = [dist.P2POp(dist.irecv, x, before) for x in out]
    batch += [dist.P2POp(dist.isend, torch.full((2,), rank + i / 4), after) for i in range(4)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert [x[0].item() for x in out] == [before + i / 4 for i in range(4)]

    # More than the receiver holds, taken in reverse.
    sends = [dist.isend(torch.full((2048,), tag), after, tag=tag) for tag in range(1000)]
    for tag in reversed(range(1000)):
        dist.recv(x := torch.zeros(2048, dtype=torch.int64), before, tag=tag)
        assert x[-1] == tag
    assert all(work.wait() for work in sends)

    # A receive that is still open holds up neither collectives nor later messages.
    late, early = (dist.irecv(torch.zeros(1), before, tag=tag).get_future() for tag in (8, 9))
    dist.send(torch.ones(1), after, tag=9)
    assert early.wait()[0].item() == 1 and not late.done()
    dist.barrier()
    dist.send(torch.full((1,), 2.0), after, tag=8)
    assert late.wait()[0].item() == 2


def check_any_source():
    dist.barrier()
    rank = dist.get_rank()
    if rank:
        for i in range(5):
            dist.send(torch.full((20_000,), 10.0 * rank + i), 0, tag=4)
        dist.barrier()
        for i in range(2 * (rank == 2)):
            dist.send(torch.tensor([i]), 0)
        return
    seen = {1: [], 2: []}
    for work, x in [(dist.irecv(x, tag=4), x) for x in torch.zeros(9, 20_000)]:
        work.wait()
        seen[work._source_rank()].append(x.unique().item())
    seen[dist.recv(x := torch.zeros(20_000), tag=4)].append(x[0].item())
    assert seen == {1: [10, 11, 12, 13, 14], 2: [20, 21, 22, 23, 24]}
    first, second = torch.tensor([-1]), torch.tensor([-1])
    works = dist.irecv(first), dist.irecv(second, 2)
    dist.barrier()
    assert all(work.wait() for work in works) and (first.item(), second.item()) == (0, 1)


def check_subgroups():
    dist.barrier()
    rank = dist.get_rank()
    # These come first: after a local group, newer PyTorch counts groups differently on rank 1.
    pair, alone = dist.new_group([1, 2]), dist.new_group([0])
    for _ in range(2):  # The second may have the name of the first.
        if rank != 1:
            local = dist.new_group([0, 2], use_local_synchronization=True)
            assert total(rank + 1, local) == 4
            dist.destroy_process_group(local)
    if rank == 0:
        assert total(5, alone) == 5
        return
    dist.broadcast(x := torch.tensor([rank]), 2, pair)
    assert x.item() == 2
    if rank == 1:
        assert dist.recv(x, group=pair) == 2 and x.item() == 7
    else:
        dist.send(torch.tensor([7]), 1, pair)


def check_futures():
    dist.barrier()
    rank = dist.get_rank()
    work = dist.all_reduce(x := torch.ones(3), async_op=True)
    assert work.get_future().then(lambda done: done.value()[0] * 2).wait().tolist() == [6] * 3
    assert work.wait() and work.is_success() and work.result()[0] is x

    # Each callback's own call must pair with the same callback's, however late a rank is.
    def nested(step, done):
        time.sleep(0.002 * ((step + rank) % SIZE))
        inner = dist.all_reduce(torch.tensor([1000.0 + step]), async_op=True)
        return done.value()[0].item(), inner.get_future().wait()[0].item()

    chains = []
    for step in range(20):
        time.sleep(0.002 * ((step * rank) % 4))
        work = dist.all_reduce(torch.tensor([1.0 * step]), async_op=True)
        chains.append(work.get_future().then(partial(nested, step)))
    assert total(1) == SIZE
    assert [chain.wait() for chain in chains] == [(3 * i, 3 * (1000 + i)) for i in range(20)]

    dist.all_gather(out := [torch.zeros(1) for _ in range(SIZE)], torch.ones(1), async_op=True)
    dist.barrier()
    assert [x.item() for x in out] == [1] * SIZE

    if rank == 0:
        work = dist.all_reduce(x := torch.ones(1), async_op=True)
        with pytest.raises(kf.CollectiveTimeoutError, match="given to wait"):
            work.wait(timedelta(milliseconds=20))
        assert not work.is_completed()
    kf.barrier()
    if rank != 0:
        work = dist.all_reduce(x := torch.ones(1), async_op=True)
    while not work.is_completed():
        os.sched_yield()
    assert x.item() == SIZE


def check_mistakes():
    dist.barrier()
    rank = dist.get_rank()
    odd = rank == 1
    with pytest.raises(kf.MismatchError, match=r"rank 1 passed float32\[5\]"):
        dist.all_reduce(torch.zeros(4 + odd))
    work = dist.all_reduce(torch.zeros(4), ReduceOp.MAX if odd else ReduceOp.SUM, async_op=True)
    with pytest.raises(RuntimeError, match="MismatchError"):
        work.get_future().wait()
    with pytest.raises(kf.MismatchError):
        work.wait()
    assert isinstance(work.exception(), kf.MismatchError) and not work.is_success()
    with pytest.raises(kf.MismatchError, match="BOR"):
        dist.all_reduce(torch.zeros(4).int(), ReduceOp.BOR if odd else ReduceOp.BAND)
    with pytest.raises(kf.MismatchError, match="sparse"):
        dist.all_reduce(torch.ones(4 + odd).to_sparse(), async_op=True).wait()
    with pytest.raises(
        kf.MismatchError, match="rank 0 sends 1 elements to rank 1, which expects 2"
    ):
        dist.all_to_all_single(torch.zeros(3), torch.zeros(3), [2, 0, 1] if odd else None)

    with pytest.raises(TypeError, match="integer or bool"):
        dist.all_reduce(torch.zeros(1), ReduceOp.BXOR)
    with pytest.raises(TypeError, match="avg"):
        dist.all_reduce(torch.zeros(1).int(), ReduceOp.AVG)
    with pytest.raises(ValueError, match="for each of 3 ranks, but got 2"):
        dist.all_gather([torch.zeros(1)] * 2, torch.zeros(1))
    with pytest.raises(ValueError, match="output to have 6 elements"):
        ALL_GATHER(torch.zeros(5), torch.zeros(2), async_op=True)
    with pytest.raises(ValueError, match="input_split_sizes"):
        dist.all_to_all_single(torch.zeros(3), torch.zeros(4))
    with pytest.raises(TypeError, match="to_dense"):
        dist.broadcast(torch.ones(2).to_sparse(), 0)
    assert total(1) == SIZE

    if rank == 0:
        dist.send(torch.ones(3), 1)
    elif odd:
        with pytest.raises(kf.MismatchError, match=r"sent float32\[3\]"):
            dist.recv(torch.zeros(4))
        assert dist.recv(torch.zeros(3)) == 0


def check_shorthand():
    dist.barrier()
    rank = dist.get_rank()
    world = dist.group.WORLD
    world.allreduce(x := torch.tensor([rank]), op=ReduceOp.MAX).wait()
    world.allreduce([x]).wait()
    world.broadcast(y := torch.tensor([rank]), 1).wait()
    world.barrier(timeout=timedelta(seconds=60)).wait()
    assert (x.item(), y.item(), world.name(), world.group_desc) == (6, 1, "kungfu", "default_pg")
