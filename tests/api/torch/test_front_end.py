"""Differentiable collectives, batch norm, sampling, metrics and uneven inputs, on two hosts."""

import copy
import math
import os
import random
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kungfu as kf
import kungfu.horovod.torch as hvd
import kungfu.torch as kt
from support.checks import each_check, run_checks
from support.forking import fork_job
from support.training import Heads, adamw, assert_trained_alike, loss_of, sgd

SIZE = 3
BATCHES = 5, 3, 0


@each_check(__file__)
def test_three_ranks_and_then_one_leaves_without_joining(checks):
    fork_job(run_checks_and_leave, [0, 0, 1], checks)


def run_checks_and_leave(checks):
    run_checks(globals(), checks)
    model = Heads()
    optimizer = kt.DistributedOptimizer(sgd(model.parameters()))
    kf.barrier()
    rank, left = kf.rank(), time.monotonic()
    if rank == 2:
        return kf.shutdown()
    with pytest.raises(kf.PeerLostError, match="rank 2"):
        if rank == 1:
            kt.join()
        loss_of(model, 0, 0).backward()
        optimizer.step()
    assert time.monotonic() - left < 10
    # Both stay, so that the other learns of rank 2's leaving, and not of ours.
    Path(f"noticed {rank}").touch()
    while not Path(f"noticed {1 - rank}").exists() and time.monotonic() - left < 20:
        time.sleep(0.01)


def seeded(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def compare_gradients(collective, on_all, inputs):
    """`on_all` maps every rank's input to every rank's output, in plain torch."""

    def loss(y, rank):
        return (y.sin() * seeded(50 + rank, *y.shape)).sum()

    inputs = [x.clone().requires_grad_() for x in inputs]
    outputs = on_all(inputs)
    total = sum(loss(y, rank) for rank, y in enumerate(outputs))
    expected = torch.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)
    x = inputs[kf.rank()].detach().requires_grad_()
    y = collective(x)
    (grad,) = torch.autograd.grad(loss(y, kf.rank()), x, create_graph=True)
    assert_close((y, grad), (outputs[kf.rank()], expected[kf.rank()]))
    penalty = sum(each.square().sum() for each in expected)
    return lambda: assert_close(
        torch.autograd.grad(grad.square().sum(), x)[0],
        torch.autograd.grad(penalty, inputs, materialize_grads=True)[kf.rank()],
    )


def check_differentiable_collectives():
    even = [seeded(rank, 6, 2) for rank in range(SIZE)]
    four = [seeded(rank, 4, 2) for rank in range(SIZE)]
    uneven = [seeded(rank, rows, 2) for rank, rows in enumerate([2, 0, 3])]
    splits = [[1, 0, 1], [0, 0, 0], [2, 1, 0]]

    def exchanged(parts):
        return [torch.cat([each[rank] for each in parts]) for rank in range(SIZE)]

    for collective, on_all, inputs in [
        (kt.all_reduce, lambda xs: [sum(xs)] * SIZE, even),
        (partial(kt.all_reduce, op="avg"), lambda xs: [sum(xs) / SIZE] * SIZE, even),
        (kt.all_gather, lambda xs: [torch.stack(xs)] * SIZE, even),
        (partial(kt.all_gather, concat=True), lambda xs: [torch.cat(xs)] * SIZE, uneven),
        (partial(kt.broadcast, root=1), lambda xs: [xs[1]] * SIZE, even),
        (kt.reduce_scatter, lambda xs: sum(xs).tensor_split(SIZE), four),
        (partial(kt.reduce_scatter, op="avg"), lambda xs: (sum(xs) / 3).tensor_split(3), four),
        (kt.all_to_all, lambda xs: exchanged([x.chunk(SIZE) for x in xs]), even),
        (
            partial(kt.all_to_all, splits=splits[kf.rank()]),
            lambda xs: exchanged([x.split(s) for x, s in zip(xs, splits, strict=True)]),
            uneven,
        ),
    ]:
        compare_second_derivatives = compare_gradients(collective, on_all, inputs)
        compare_second_derivatives()
    with_ties_and_zeros = [x.round() for x in even]
    for op, plain in {"min": torch.amin, "max": torch.amax, "prod": torch.prod}.items():
        compare_gradients(
            partial(kt.all_reduce, op=op),
            lambda xs, plain=plain: [plain(torch.stack(xs), 0)] * SIZE,
            with_ties_and_zeros,
        )


def check_kungfus_names():
    rank, ops = kt.current_rank(), kt.ops
    place = rank, kt.current_cluster_size(), kt.current_local_rank(), kt.current_local_size()
    assert place == [(0, 3, 0, 2), (1, 3, 1, 2), (2, 3, 0, 1)][int(os.environ["KUNGFU_RANK"])]
    kt.run_barrier()
    for dtype in (torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.complex64):
        x, y, z = (torch.full((2,), rank + 1, dtype=dtype) for _ in range(3))
        assert ops.all_reduce_fn(x).tolist() == [6, 6]
        assert ops.all_gather(x).tolist() == [[1, 1], [2, 2], [3, 3]]
        ops.inplace_all_reduce_op(x, "prod")
        starts = [
            partial(ops.inplace_all_reduce_async_op, y, "y"),
            partial(ops.collective.inplace_broadcast_async_op, z, "z"),
        ]
        ops.wait_all_handles([start() for start in starts[:: 1 if rank else -1]])
        assert (x.tolist(), y.tolist(), z.tolist()) == ([6, 6], [6, 6], [1, 1])


def check_broadcast_parameters():
    def state(rank):
        dtypes = torch.bool, torch.int64, torch.float16, torch.bfloat16, torch.complex64
        return {str(t): seeded(rank, 3, 4).mul(2).round().to(t).T for t in dtypes}

    own = state(kf.rank())
    kt.broadcast_parameters({**dict(reversed(own.items())), "extra": None} if kf.rank() else own, 2)
    assert_close(own, state(2), rtol=0, atol=0)
    with pytest.raises(kf.MismatchError, match=r"rank 0 passed bias .*\[2\] where rank 2 .*\[3\]"):
        kt.broadcast_parameters(nn.Linear(2, 2 + kf.rank() // 2))


def check_sync_batch_norm():
    for plain, rows, rest, options in [
        (nn.BatchNorm2d, [2, 3, 1], (3, 2), {}),
        (nn.BatchNorm1d, [1, 0, 2], (), {"momentum": None}),
        (nn.BatchNorm3d, [1, 1, 1], (2, 1, 2), {"affine": False, "track_running_stats": False}),
    ]:
        torch.manual_seed(0)
        reference = nn.Sequential(plain(4, **options)).double()
        for parameter in reference.parameters():
            nn.init.normal_(parameter)
        model = copy.deepcopy(kt.SyncBatchNorm.convert(copy.deepcopy(reference)))
        for step in range(3):
            if step == 2 and not options:
                model.eval(), reference.eval()
            whole = (seeded(step, sum(rows), 4, *rest) + 100).requires_grad_()
            slope = seeded(9, *whole.shape)
            x = whole.detach().split(rows)[kf.rank()].requires_grad_()
            y, expected = model(x), reference(whole)
            y.backward(slope.split(rows)[kf.rank()])
            expected.backward(slope)
            assert_close((y, x.grad), [t.split(rows)[kf.rank()] for t in (expected, whole.grad)])
        assert_close(model.state_dict(), reference.state_dict())
        for own, twin in zip(model.parameters(), reference.parameters(), strict=True):
            assert_close(kf.all_reduce(own.grad), twin.grad)

    whole = (seeded(0, 12, 4) + 1000).float()
    expected = nn.BatchNorm1d(4).double()(whole.double()).float().chunk(SIZE)[kf.rank()]
    assert_close(hvd.SyncBatchNorm(4)(whole.chunk(SIZE)[kf.rank()]), expected, rtol=0, atol=1e-3)
    half = seeded(kf.rank(), 5, 4).bfloat16().requires_grad_()
    (y := kt.SyncBatchNorm(4)(half)).square().sum().backward()
    assert y.dtype == half.grad.dtype == torch.bfloat16


def check_the_sampler():
    for count in (0, 2, 10):
        for shuffle in (False, True):
            sampler = kt.ShardSampler(range(count), shuffle=shuffle)
            shares = kf.all_gather_object(list(sampler))
            assert sorted(index for share in shares for index in share) == list(range(count))
            assert len(sampler) == len(shares[kf.rank()]) == len(range(kf.rank(), count, SIZE))
    sampler = kt.ShardSampler(range(101), shuffle=True, drop_last=True)
    first = list(sampler)
    sampler.set_epoch(1)
    assert len(first) == 33 and first != list(sampler) != sorted(sampler)


def check_metrics():
    rank = kf.rank()
    assert kt.average_metrics(rank) == 1
    own = {"loss": [2.0, 6.0, math.nan][rank], "hits": torch.tensor([rank, 4])}
    mean = kt.average_metrics(dict(reversed(own.items())) if rank else own, [3, 1, 0][rank])
    assert mean["loss"] == 3 and mean["hits"].tolist() == [0.25, 4]
    with pytest.raises(kf.MismatchError, match="different metrics"):
        kt.average_metrics({"ab"[rank % 2]: 1.0})


def check_a_subgroup():
    group, model, reference = kf.new_group([2, 0]), Heads(), Heads()
    optimizer = kt.DistributedOptimizer(sgd(model.parameters()), group=group)
    plain, members = sgd(reference.parameters()), group.ranks if group else [1]
    for step in range(3):
        model.zero_grad(), reference.zero_grad()
        loss_of(model, kf.rank(), step).backward()
        (sum(loss_of(reference, rank, step) for rank in members) / len(members)).backward()
        optimizer.step(), plain.step()
    assert_close(model.state_dict(), reference.state_dict())


def check_uneven_inputs():
    """The divisor stays 3. Ranks also join with a discarded backward pass still being reduced."""
    for wrap, join, counts, discards in [
        (partial(kt.DistributedOptimizer, bucket_bytes=100), kt.join, BATCHES, ()),
        (hvd.DistributedOptimizer, hvd.join, BATCHES, (0, 1, 2)),
        (partial(kt.DistributedOptimizer, bucket_bytes=100), kt.join, (2, 4, 3), (0,)),
        (kt.DistributedOptimizer, kt.join, (3, 3, 3), (1,)),
    ]:
        model, reference = Heads(), Heads()
        optimizer, plain = wrap(adamw(model.parameters())), adamw(reference.parameters())
        for epoch in range(2):
            for step in range(counts[kf.rank()]):
                optimizer.zero_grad()
                loss_of(model, kf.rank(), 10 * epoch + step).backward()
                optimizer.step()
            if kf.rank() in discards:
                optimizer.zero_grad()
                loss_of(model, kf.rank(), 99).backward()
            assert counts[join()] == max(counts)
            for step in range(max(counts)):
                plain.zero_grad()
                active = [rank for rank in range(SIZE) if step < counts[rank]]
                (sum(loss_of(reference, r, 10 * epoch + step) for r in active) / SIZE).backward()
                plain.step()
            assert_trained_alike(model, reference)


def check_uneven_inputs_at_random():
    model, reference, own = Heads(), Heads(), random.Random(kf.rank())
    optimizer = kt.DistributedOptimizer(sgd(model.parameters()), bucket_bytes=100)
    plain, shared = sgd(reference.parameters()), random.Random("shared")
    for _ in range(20):
        heads = [shared.choices("AAAB", k=shared.randrange(4)) for _ in range(SIZE)]
        for step, head in enumerate(heads[kf.rank()]):
            optimizer.zero_grad()
            loss_of(model, kf.rank(), step, head).backward()
            optimizer.step()
            if own.random() < 0.4:
                loss_of(model, kf.rank(), 99).backward()
        kt.join()
        for step in range(max(map(len, heads))):
            plain.zero_grad()
            for rank in (rank for rank in range(SIZE) if step < len(heads[rank])):
                (loss_of(reference, rank, step, heads[rank][step]) / SIZE).backward()
            plain.step()
        assert_trained_alike(model, reference)


def check_uneven_inputs_with_everything_else():
    def train(model, optimizer, ranks_at, join):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        for epoch in range(2):
            for step in range(max(BATCHES)):
                if not (active := ranks_at(step)):
                    break
                optimizer.zero_grad()
                rows = torch.tensor([[r, 3 + step, 8 + epoch] for r in active]).ravel()
                (model(rows).sin().sum() / (1 if join else SIZE)).backward()
                optimizer.step()
                scheduler.step()
            if join:
                join(model, scheduler)
        return scheduler.last_epoch

    torch.manual_seed(0)
    reference = nn.Sequential(nn.Embedding(10, 4, sparse=True), nn.BatchNorm1d(4)).double()
    model, rank = kt.SyncBatchNorm.convert(copy.deepcopy(reference)), kf.rank()
    optimizer = kt.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1))
    assert train(model, optimizer, lambda step: [rank] * (step < BATCHES[rank]), kt.join) == 10
    plain = torch.optim.SGD(reference.parameters(), lr=0.1)
    train(reference, plain, lambda step: [r for r in range(SIZE) if step < BATCHES[r]], None)
    assert_trained_alike(model, reference)
    assert_close(model.state_dict(), reference.state_dict())


def check_calls_while_a_rank_has_joined():
    for slow in (1, 2):  # Rank 1 joins before the calls begin, and then while one is waiting.
        if (kf.rank() == 1) == (slow == 1):
            time.sleep(0.1)
        if kf.rank() != 1:
            x = torch.tensor([kf.rank() + 1.0])
            for _ in range(2):
                assert hvd.allreduce(x * 3, name="again").item() == 4
            assert [kt.all_reduce(x, op=op).item() for op in ("min", "prod")] == [1, 3]
            assert kt.all_reduce(-x.int(), op="max").item() == -1
            assert hvd.allgather(x).tolist() == [1, 3]
            assert hvd.grouped_allreduce([x, x.long()], op=hvd.Sum) == [4, 4]
            assert hvd.allreduce(x, op=hvd.Adasum).item() == pytest.approx(2)
            assert kt.average_metrics(x.item()) == 2
            hvd.barrier()
            with pytest.raises(kf.MismatchError, match=r"join\(\) was called by rank 1"):
                hvd.broadcast(x, 0)
        assert kt.join() != 1


def check_joining_after_a_wait_gave_up():
    handle = None
    if kf.rank() == 0:
        handle = kt.ops.inplace_all_reduce_async_op(x := torch.ones(1), "polled")
        with pytest.raises(TimeoutError):
            handle.wait(timeout=0)
    kf.barrier(name="gave up")
    if handle is not None:
        handle.wait(timeout=20)
        assert x.item() == 1
    kt.join()


def test_converting_drops_no_activation():
    class WithActivation(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    with pytest.raises(TypeError, match="WithActivation has a forward"):
        kt.SyncBatchNorm.convert(nn.Sequential(WithActivation(2)))
    for kind in (nn.SyncBatchNorm, hvd.SyncBatchNorm):
        assert type(kt.SyncBatchNorm.convert(kind(2))) is kt.SyncBatchNorm


@pytest.mark.parametrize(
    ("own", "visible", "index"), [("5", "5", 0), ("5", "4,5,6", 1), ("2", None, 2), (None, "7", 0)]
)
def test_get_cuda_index(monkeypatch, own, visible, index):
    for name, value in (("KUNGFU_CUDA_VISIBLE_DEVICES", own), ("CUDA_VISIBLE_DEVICES", visible)):
        monkeypatch.delenv(name, raising=False)
        if value:
            monkeypatch.setenv(name, value)
    assert kt.get_cuda_index() == index
