"""The default group of an elastic job, through kills, joins and resizes."""

import gc
import os
from itertools import groupby
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import kungfu as kf
from support.disturbing import die_once, launch, resize

SAMPLES, STEPS = 48, 8


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)).double()
    return model, torch.optim.AdamW(model.parameters(), lr=0.05)


def take_step(model, optimizer, indices):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(SAMPLES, 4, generator=generator, dtype=torch.float64)[indices]
    optimizer.zero_grad()
    (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()


def total(value, group=None):
    dist.all_reduce(tensor := torch.tensor(value), group=group)
    return tensor.item()


@pytest.mark.slow
def test_ddp_through_losses_and_resizes_equals_one_process(tmp_path):
    launch(train_with_ddp, ["-np", "3", "-min-np", "1"], str(tmp_path))
    assert sorted(path.name for path in tmp_path.glob("passed *")) == ["passed 0", "passed left"]


def train_with_ddp(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial

    gc.freeze()
    dist.init_process_group("kungfu")
    assert (dist.get_rank(), dist.get_world_size()) == (kf.rank(), kf.size())
    dist.barrier()
    early_group, early_mesh = dist.new_group(), init_device_mesh("cpu", (kf.size(),))
    if Path(folder, "died first").exists():
        with pytest.raises(kf.KungFuError, match="added to a running job"):
            total(1)
    else:
        assert total(1) == total(1, early_group) == 3
    model, optimizer = network(os.getpid() if kf.rank() else 0)
    sampler = kf.elastic.Sampler(SAMPLES, global_batch=6)
    state = kf.elastic.State(model=model, optimizer=optimizer, sampler=sampler, steps=[])
    kept = []

    @torch.compile(backend="eager", fullgraph=True)
    def compiled_place(x):
        return x + 10 * dist.get_rank() + dist.get_world_size()

    def die_in_backward(grad):
        if len(state.steps) in (2, 5):
            die_once(folder, "first" if len(state.steps) == 2 else "second", 0)

    model[0].weight.register_hook(die_in_backward)

    @kf.elastic.run
    def train(state):
        for stale in [
            lambda: dist.broadcast(torch.ones(1), 0, early_group),
            lambda: DTensor.from_local(torch.ones(1), early_mesh, [Partial()]).full_tensor(),
            *(lambda old=old: old(torch.ones(4).double()) for old in kept),
        ]:
            with pytest.raises(kf.KungFuError, match="Make it inside the function"):
                stale()
        with pytest.raises(kf.KungFuError, match="groups of other backends"):
            dist.new_group(backend="gloo")
        assert compiled_place(torch.zeros(1)).item() == 10 * kf.rank() + kf.size()
        use_new_groups()
        kept.append(ddp := DistributedDataParallel(model, bucket_cap_mb=1e-4))
        for indices in sampler.steps(sampler):
            state.steps.append(kf.all_gather_object(indices))
            take_step(ddp, optimizer, indices)
            state.commit()
            if len(state.steps) == 3:
                resize(3, state.commit)
            if len(state.steps) == 7:
                resize(1, state.commit)
        return True

    if not train(state):
        assert dist.get_rank() == -1
        with pytest.raises(SystemExit, match="0"):
            total(1)
        dist.destroy_process_group()
        return Path(folder, "passed left").touch()
    assert [size for size, _ in groupby(map(len, state.steps))] == [3, 2, 3, 2, 1]
    batches = [[index for share in step for index in share] for step in state.steps]
    assert sorted(index for batch in batches for index in batch) == list(range(SAMPLES))
    alone = network(0)
    for batch in batches:
        take_step(*alone, batch)
    assert_close(model.state_dict(), alone[0].state_dict(), rtol=1e-9, atol=1e-9)
    Path(folder, f"passed {total(dist.get_rank())}").touch()
    dist.destroy_process_group()


def use_new_groups():
    """DTensor caches by meshes that compare equal, although this rank's place in them differs."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    rank, size = kf.rank(), kf.size()
    mesh, whole = init_device_mesh("cpu", (size,)), torch.arange(49.0).view(7, 7)
    doubled = 2 * distribute_tensor(whole, mesh, [Replicate()])
    sharded = doubled.redistribute(placements=[Shard(0)])
    assert_close(sharded.to_local(), 2 * whole.chunk(size)[rank])
    assert_close(sharded.redistribute(placements=[Shard(1)]).full_tensor(), 2 * whole)
    for _ in range(2):  # The second has the name of the first.
        group = dist.new_group(use_local_synchronization=True)
        assert total(1, group) == size
        dist.destroy_process_group(group)
    ends = dist.new_group(ranks := sorted({0, size - 1}))
    assert rank not in ranks or total(rank, ends) == size - 1
