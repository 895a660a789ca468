"""The default group of an elastic job, through kills, joins and resizes."""

import gc
import os
import signal
import subprocess
import sys
from datetime import timedelta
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
from support.jobs import job_environment, rank_command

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
                ddp(torch.ones(4).double())  # Its hooks now wait for the next backward pass.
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


@pytest.mark.slow
def test_losses_inside_ddp_and_fsdp_are_survived_but_a_mismatch_is_not(tmp_path):
    command = [sys.executable, "-P", "-m", "kungfu.cli.run", "-q", "-np", "5", "-min-np", "1"]
    command += rank_command(fail_in_another_way_at_each_size, [str(tmp_path)])
    done = subprocess.run(
        command, env=job_environment(), capture_output=True, text=True, timeout=110
    )
    output = done.stdout + done.stderr
    raised = {path.name: path.read_text() for path in tmp_path.iterdir()}
    expected = {f"{rank} of {n}": "PeerLostError" for n in (5, 4, 3) for rank in range(n - 1)}
    expected |= {"4 of 5": "RuntimeError", "0 of 2": "MismatchError", "1 of 2": "MismatchError"}
    assert done.returncode != 0 and raised == expected, output[-12000:]


def fail_in_another_way_at_each_size(folder):
    from torch.distributed.fsdp import fully_shard

    class FailsInBackward(torch.nn.Module):
        """Raises a RuntimeError from the line at which DDP raises one for a loss."""

        def forward(self, x):
            y = x.exp()
            return y.mul_(2) if kf.rank() == 4 else y

    def die(*arguments):
        if kf.rank() == kf.size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def mismatch(state, bucket):
        return dist.all_reduce(bucket.buffer()[kf.rank() :], async_op=True).get_future()

    def make_model(size):
        model = network(0)[0].append(FailsInBackward())
        if size in (5, 2):
            model = DistributedDataParallel(model)
            if size == 2:
                model.register_comm_hook(None, mismatch)
            return model
        if size == 4:
            model[1].register_forward_hook(die)
        else:
            model[1].register_full_backward_hook(die)
        fully_shard(model[0])
        fully_shard(model[2])
        return fully_shard(model)

    @kf.elastic.run
    def train(state):
        dist.init_process_group("kungfu")
        note = Path(folder, f"{dist.get_rank()} of {dist.get_world_size()}")
        try:
            model = make_model(kf.size())
            dist.barrier()
            model(torch.ones(2, 4).double()).sum().backward()
        except Exception as error:
            note.write_text(type(error).__name__)
            if isinstance(error, kf.MismatchError):
                kf.barrier()  # The job ends with the first rank that raises it.
            raise
        finally:
            dist.destroy_process_group()

    gc.freeze()
    train(kf.elastic.State())


@pytest.mark.slow
def test_a_worker_that_freezes_while_a_group_forms_is_dropped(tmp_path):
    launch(freeze_before_new_group, ["-np", "3", "-min-np", "1"], str(tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0 was 0", "1 was 1"]


def freeze_before_new_group(folder):
    dist.init_process_group("kungfu")
    first_rank = dist.get_rank()

    @kf.elastic.run
    def train(state):
        dist.barrier()
        if kf.rank() == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        if kf.size() == 3:
            dist.new_group([1, 2], timeout=timedelta(seconds=1))  # Rank 2 is its rank 1.
        assert total(1) == 2

    gc.freeze()
    train(kf.elastic.State())
    Path(folder, f"{dist.get_rank()} was {first_rank}").touch()
