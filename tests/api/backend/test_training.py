"""Stock DDP, DTensor and FSDP2 on the backend, against one process that sees all the batches."""

import copy
import os
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from support.checks import each_check, run_checks
from support.forking import fork_job
from support.jobs import job_environment, rank_command

assert_close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-11)
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


@each_check(__file__)
def test_ddp(checks):
    fork_job(run_ddp_checks, [0, 0, 0], checks, env={"GLOO_SOCKET_IFNAME": "lo"})


@pytest.mark.slow
def test_sharding_under_torchrun():
    torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", "--nproc-per-node=2"]
    flags = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *flags, "--no-python", *rank_command(train_sharded, ())]
    done = subprocess.run(
        command, env=job_environment(), capture_output=True, text=True, timeout=110
    )
    assert done.returncode == 0, done.stderr[-8000:]


@pytest.mark.slow
def test_compiled_ddp_equals_gloo():
    fork_job(train_compiled, [0, 0], env={"GLOO_SOCKET_IFNAME": "lo"})


def network(seed=0):
    torch.manual_seed(seed)
    layers = [nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)]
    return nn.Sequential(*layers).double()


def batch(step, rank):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randn(4, 8, dtype=torch.float64, generator=generator)


def loss(model, step, rank):
    return (model(batch(step, rank)) - 1).square().mean()


def combined_loss(model, step, ranks, size, loss=loss):
    return sum(loss(model, step, rank) for rank in ranks) / size


def train(model, loss_at, steps=4):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        loss_at(model, step).backward()
        optimizer.step()
    return optimizer


def weights(model):
    return torch.cat([parameter.detach().reshape(-1) for parameter in model.parameters()])


def assert_replicas_equal(model, group=None):
    own = weights(model)
    every = [own * 0 for _ in range(dist.get_world_size(group))]
    dist.all_gather(every, own, group)
    assert all(other.equal(own) for other in every)


def run_ddp_checks(checks):
    rank, size = int(os.environ["KUNGFU_RANK"]), 3
    dist.init_process_group("kungfu", f"file://{os.getcwd()}/torch", rank=rank, world_size=size)
    run_checks(globals(), checks)
    # It ends with no destroy_process_group, and with a future still open.
    dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future()


def place():
    return dist.get_rank(), dist.get_world_size()


def file_behind(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return line


def check_options():
    rank, size = place()
    train(expected := network(), lambda model, step: combined_loss(model, step, range(size), size))
    for options in [{}, {"gradient_as_bucket_view": True}, {"static_graph": True}]:
        # Other ranks start elsewhere, and must take rank 0's weights.
        model = DistributedDataParallel(network(rank), bucket_cap_mb=1e-4, **options)
        train(model, partial(loss, rank=rank))
        assert_close(weights(model), weights(expected))
        assert_replicas_equal(model)


def check_accumulation():
    for leftover in ("step early", "zero_grad", "carry over"):
        accumulation(*place(), leftover)


def check_shared_buckets():
    rank, size = place()

    def wide():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 300)).double()

    train(expected := wide(), partial(combined_loss, ranks=range(size), size=size))
    for as_view in (False, True):
        model = DistributedDataParallel(wide(), gradient_as_bucket_view=as_view)
        # A tensor of the user's stays where it is, even if it is reduced during backward.
        address = (own := torch.zeros(1 << 18)).data_ptr()
        model.module[0].weight.register_hook(lambda grad, own=own: dist.all_reduce(own))
        train(model, partial(loss, rank=rank))
        assert_close(weights(model), weights(expected))
        assert own.data_ptr() == address
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        return
    assert "memfd:kungfu-arena" in file_behind(model.module[2].weight.grad.data_ptr())
    with mock.patch.object(torch.UntypedStorage, "_swap_data_ptr_", side_effect=TypeError) as swap:
        train(model := DistributedDataParallel(wide()), partial(loss, rank=rank))
    assert swap.called
    assert_close(weights(model), weights(expected))


def check_hooks():
    rank = dist.get_rank()
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    def gradients(hook, state=None, group=None):
        model = DistributedDataParallel(network().float(), process_group=group, bucket_cap_mb=1e-4)
        if isinstance(hook, dist.BuiltinCommHookType):
            model._register_builtin_comm_hook(hook)
        elif hook is not None:
            model.register_comm_hook(state, hook)
        for step in range(4):
            model.zero_grad()
            model(batch(step, rank).float()).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    def bfloat16_hook(group, bucket):
        return default_hooks.bf16_compress_hook(group, bucket)

    exact = gradients(None, group=(gloo := dist.new_group(backend="gloo")))
    assert_close(gradients(None), exact, rtol=0, atol=1e-7)
    assert_close(gradients(default_hooks.allreduce_hook), exact, rtol=0, atol=1e-7)
    assert_close(gradients(default_hooks.fp16_compress_hook), exact, rtol=0, atol=3e-4)
    assert_close(gradients(dist.BuiltinCommHookType.ALLREDUCE), exact, rtol=0, atol=1e-7)
    for group in (None, gloo):
        halves = gradients(dist.BuiltinCommHookType.FP16_COMPRESS, group=group)
        assert_close(halves, exact, rtol=0, atol=3e-4)
        assert all(grad.equal(grad.half().float()) for grad in halves)
    assert_close(gradients(bfloat16_hook), exact, rtol=0, atol=3e-3)
    # At full rank it loses nothing. Its callbacks make calls of their own, for several buckets.
    state = powerSGD_hook.PowerSGDState(
        None, start_powerSGD_iter=2, min_compression_rate=0.1, matrix_approximation_rank=8
    )
    assert_close(gradients(powerSGD_hook.powerSGD_hook, state), exact, rtol=0, atol=1e-4)


def check_uneven_inputs():
    """A rank that has run out adds zeros. The divisor counts all ranks, or those with input."""
    rank, size = place()
    counts = [5, 3, 0]
    expected, model = network(), DistributedDataParallel(network())
    ours, theirs = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, expected))
    for counts_all in (True, False, False, True):
        with model.join(divide_by_initial_world_size=counts_all):
            for step in range(counts[rank]):
                ours.zero_grad()
                loss(model, step, rank).backward()
                ours.step()
        for step in range(max(counts)):
            theirs.zero_grad()
            active = [other for other in range(size) if step < counts[other]]
            combined_loss(expected, step, active, size if counts_all else len(active)).backward()
            theirs.step()
    assert_close(weights(model), weights(expected))
    assert_replicas_equal(model)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network()
        self.heads = nn.ModuleList(nn.Linear(3, 1).double() for _ in "ABC")

    def forward(self, x, head):
        return self.heads[head](self.body(x))


def check_unused_parameters():
    rank, size = place()

    def own_loss(model, step, rank):
        return model(batch(step, rank), rank % 2).square().mean()

    expected, model = Heads(), DistributedDataParallel(Heads(), find_unused_parameters=True)
    train(model, partial(own_loss, rank=rank), 5)
    train(expected, partial(combined_loss, ranks=range(size), size=size, loss=own_loss), 5)
    assert_close(weights(model), weights(expected))
    assert_equal(weights(model.module.heads[2]), weights(Heads().heads[2]))
    assert_replicas_equal(model)


def accumulation(rank, size, leftover):
    def run(model, loss_at, no_sync):
        optimizer, pending = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), 0
        for step in range(20):
            pending, ends_epoch = pending + 1, step % 10 == 9
            steps = pending == 4 or (ends_epoch and leftover == "step early")
            with nullcontext() if steps else no_sync():
                loss_at(model, step).backward()
            if steps:
                optimizer.step()
            if steps or (ends_epoch and leftover == "zero_grad"):
                optimizer.zero_grad()
                pending = 0
        return weights(model)

    model = DistributedDataParallel(network())
    expected = run(network(), partial(combined_loss, ranks=range(size), size=size), nullcontext)
    assert_close(run(model, partial(loss, rank=rank), model.no_sync), expected)


def check_sparse_and_buffers():
    rank, size = place()

    def embedding():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(10, 8, sparse=True), network()).double()

    def own_loss(model, step, rank):
        return model(torch.tensor([rank, step, 7, 7])).square().mean()

    expected, model = embedding(), DistributedDataParallel(embedding())
    for step in range(3):
        own_loss(model, step, rank).backward()
        combined_loss(expected, step, range(size), size, own_loss).backward()
        for each in (model, expected):
            assert next(each.parameters()).grad.is_sparse
            torch.optim.SGD(each.parameters(), lr=0.1).step()
            each.zero_grad()
    assert_close(weights(model), weights(expected))

    normalised = DistributedDataParallel(nn.BatchNorm1d(8).double())
    normalised(batch(0, rank)).sum().backward()
    normalised.eval()(batch(1, rank))
    assert_close(normalised.module.running_mean, 0.1 * batch(0, 0).mean(0))


def check_checkpoint():
    """Only rank 0 has loaded it."""
    rank = dist.get_rank()
    saved = train(trained := network(), partial(loss, rank=0))
    saved.param_groups[0]["lr"] = 0.5
    model = DistributedDataParallel(copy.deepcopy(trained) if rank == 0 else network(1))
    optimizer = torch.optim.AdamW(model.parameters())
    dist.broadcast_object_list(state := [saved.state_dict() if rank == 0 else None], 0)
    optimizer.load_state_dict(state[0])
    assert_equal(weights(model), weights(trained))
    assert_equal(optimizer.state_dict()["state"], saved.state_dict()["state"])
    assert optimizer.param_groups[0]["lr"] == 0.5


def check_profiler():
    rank, model, x = dist.get_rank(), DistributedDataParallel(network()), torch.ones(3)
    with torch.profiler.profile() as profile:
        loss(model, 0, rank).backward()
        dist.broadcast(x, 0)
        dist.reduce_scatter(x, [x.clone()] * 3)
        if rank == 0:
            # Neither can end before the send, so both last as long as the pause.
            works = [dist.all_gather([x * 0, x * 1, x * 2], x, async_op=True), dist.irecv(x * 0, 1)]
            time.sleep(0.05)
            for other in (1, 2):
                dist.send(x, other)
        else:
            dist.recv(x)
            works = [dist.all_gather([x * 0, x * 1, x * 2], x, async_op=True)]
            works += [dist.isend(x, 0)] if rank == 1 else []
        for work in works:
            work.wait()
        dist.barrier()
    events = [event for event in profile.events() if event.name.startswith("kungfu:")]
    names = [event.name.removeprefix("kungfu:") for event in events]
    middle = ["all_gather recv send send", "recv all_gather send", "recv all_gather"][rank].split()
    assert names == ["all_reduce", "broadcast", "reduce_scatter", *middle, "barrier"]
    assert rank or all(event.time_range.elapsed_us() >= 50_000 for event in events[3:5])


def check_distributed_checkpoint():
    from torch.distributed import checkpoint
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Shard, distribute_tensor

    def state_of(whole, group, axis):
        mesh = DeviceMesh.from_group(group, "cpu")
        return {"sharded": distribute_tensor(whole, mesh, [Shard(axis)]), "plain": whole[0].clone()}

    rank, whole, pair = dist.get_rank(), torch.arange(35.0).view(5, 7), dist.new_group([0, 2])
    checkpoint.save(state_of(whole, dist.group.WORLD, 0), checkpoint_id="saved 1")
    checkpoint.async_save(
        state_of(2 * whole, dist.group.WORLD, 0), checkpoint_id="saved 2"
    ).result()
    for factor in (1, 2) if rank != 1 else ():
        state = state_of(0 * whole, pair, 1)
        checkpoint.load(state, checkpoint_id=f"saved {factor}", process_group=pair)
        assert_equal(state["sharded"].to_local(), factor * whole.chunk(2, 1)[rank // 2])
        assert_equal(state["plain"], factor * whole[0])


def check_alone():
    """A group of one changes no bit."""
    rank = dist.get_rank()
    group = dist.new_group([rank], use_local_synchronization=True)

    def own_loss(model, step):
        return model(batch(step, rank).float()).square().mean()

    model = DistributedDataParallel(network().float(), process_group=group)
    train(model, own_loss, 5)
    train(expected := network().float(), own_loss, 5)
    assert_equal(weights(model), weights(expected))


class Wide(nn.Module):
    """Has more than one bucket, and a call at which the compiler must break its graph."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(8, 400).double(), nn.Linear(400, 400).double()
        self.register_buffer("offset", torch.tensor(float(dist.get_rank())))

    def forward(self, x, group):
        dist.all_reduce(total := x.sum(), group=group, async_op=True).wait()
        return self.second(self.first(x + self.offset).tanh()) + total


def train_compiled():
    rank, graphs = int(os.environ["KUNGFU_RANK"]), []
    dist.init_process_group("kungfu", f"file://{os.getcwd()}/torch", rank=rank, world_size=2)

    def count_graphs(graph, inputs):
        graphs.append(graph)
        return graph

    def trained(group, is_ddp_inside):
        torch.compiler.reset()
        graphs.clear()
        wrap = partial(DistributedDataParallel, process_group=group, bucket_cap_mb=1)
        compiled = partial(torch.compile, backend=count_graphs)
        model = compiled(wrap(Wide())) if is_ddp_inside else wrap(compiled(Wide()))
        train(model, lambda model, step: model(batch(step, rank), group).square().mean())
        layers = [graph.code.count("linear(") for graph in graphs]
        assert list(filter(None, layers)) == [1, 1], "the graph was not split between the buckets"
        return weights(model)

    expected = trained(dist.new_group(backend="gloo"), True)
    for is_ddp_inside in (True, False):
        assert_close(trained(dist.group.WORLD, is_ddp_inside), expected)


def train_sharded():
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    for _ in range(2):  # torchrun's store still holds the first group's keys.
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("kungfu")
    rank, size, world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD

    x = torch.tensor([rank, 10.0 + rank])
    assert functional.all_reduce(x, "avg", world).tolist() == [0.5, 10.5]
    assert functional.all_gather_tensor(x, 0, world).tolist() == [0, 10, 1, 11]
    assert functional.reduce_scatter_tensor(x, "sum", 0, world).tolist() == [1 + 20 * rank]
    swapped = functional.all_to_all_single(x, None, None, world)
    assert swapped.tolist() == [10 * rank, 10 * rank + 1]
    dist.all_reduce(pending := functional.broadcast(x, 1, world))
    assert pending.tolist() == [2, 22]

    line, grid = (init_device_mesh("cpu", shape) for shape in [(2,), (1, 2)])
    whole = torch.arange(35.0).view(5, 7)
    sharded = distribute_tensor(whole * (rank == 0), line, [Shard(0)])
    assert_equal(sharded.to_local(), whole.chunk(2)[rank])
    assert_equal(sharded.redistribute(line, [Shard(1)]).to_local(), whole.chunk(2, 1)[rank])
    assert_equal((sharded.t() @ sharded).full_tensor(), whole.t() @ whole)
    summed = DTensor.from_local(whole, grid, [Replicate(), Partial()])
    assert_equal(summed.redistribute(grid, [Replicate(), Shard(0)]).full_tensor(), 2 * whole)

    def full_weights(model):
        parts = (getattr(each, "full_tensor", each.detach)() for each in model.parameters())
        return torch.cat([part.reshape(-1) for part in parts])

    train(expected := network(), lambda model, step: combined_loss(model, step, range(size), size))
    hybrid = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    # An older PyTorch waits for a CUDA event on a hybrid mesh, whatever the backend.
    for mesh in [line] if torch.__version__ < "2.9" else [line, hybrid]:
        model = network()
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        train(model, partial(loss, rank=rank))
        assert_close(full_weights(model), weights(expected))

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    train(model := parallelize_module(network(), line, plan), partial(loss, rank=0))
    train(expected := network(), partial(loss, rank=0))
    assert_close(full_weights(model), weights(expected))
    dist.destroy_process_group()
