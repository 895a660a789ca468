"""The backend on CUDA tensors: on the fake libraries, and on any real GPU."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import kungfu as kf
from support import fake_cuda
from support.gpus import launch_on, on_both, torch_device
from support.training import Heads, loss_of, sgd, weights


def check_calls(device, is_async):
    rank, size = dist.get_rank(), dist.get_world_size()
    parts = [torch.arange(2.0 * size, device=device) + 10 * other for other in range(size)]
    own, total = parts[rank], sum(parts)

    def run(call, *arguments, **options):
        if work := call(*arguments, async_op=is_async, **options):
            work.wait()
        return arguments[0]

    def empty(count=2 * size):
        return torch.zeros(count, device=device)

    assert_close(run(dist.all_reduce, own.clone()), total)
    assert_close(run(dist.all_reduce, own.repeat(2, 1).T, op=dist.ReduceOp.AVG)[:, 0], total / size)
    assert_close(run(dist.reduce, own.clone(), 0), own if rank else total)
    assert_close(run(dist.broadcast, own.clone(), 1), parts[1])
    assert_close(run(dist.all_gather, [empty() for _ in parts], own), parts)
    assert_close(run(dist.all_gather_single, empty(2 * size * size), own), torch.cat(parts))
    assert_close(run(dist.reduce_scatter_single, empty(2), own), total.chunk(size)[rank])
    assert_close(run(dist.reduce_scatter, empty(2), list(own.chunk(size))), total.chunk(size)[rank])
    exchanged = torch.cat([part.chunk(size)[rank] for part in parts])
    assert_close(run(dist.all_to_all_single, empty(), own), exchanged)


def check_order_without_waiting(device):
    size = dist.get_world_size()
    x = torch.ones(2, size, device=device).T  # Each call on it copies, before and after.
    parts, swapped = list(torch.zeros(size, 2 * size, device=device)), x.new_zeros(2 * size)
    works = [
        dist.all_reduce(x, async_op=True),
        dist.all_reduce(x, async_op=True),
        dist.all_gather(parts, x, async_op=True),
        dist.all_to_all_single(swapped, parts[1], async_op=True),
    ]
    dist.all_reduce(swapped)
    assert swapped.tolist() == [size**3] * 2 * size
    with torch.cuda.stream(torch.cuda.Stream()):
        y = torch.ones(3, device=device)
        assert dist.all_reduce(y, async_op=True).get_future().wait()[0].tolist() == [size] * 3
    for work in works:
        work.wait()


def check_a_strided_receive(device):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.full((3, 2), float(dist.get_rank()), device=device).T
        work = dist.irecv(x, 1) if dist.get_rank() == 0 else dist.isend(x, 0)
        work.get_future().wait()
        work.wait()
        assert x.sum() == 6


def check_ddp(device):
    model = Heads().to(device)
    reference = copy.deepcopy(model)
    ddp = DistributedDataParallel(model, bucket_cap_mb=1e-4, find_unused_parameters=True)
    for trained, ranks in [(ddp, [kf.rank()]), (reference, range(kf.size()))]:
        optimizer = sgd(trained.parameters())
        for step in range(3):
            optimizer.zero_grad()
            (sum(loss_of(trained, rank, step) for rank in ranks) / len(ranks)).backward()
            optimizer.step()
    assert_close(weights(model), weights(reference))


def use_the_backend(kind):
    device = torch_device()
    dist.init_process_group("kungfu")
    for is_async in (False, True):
        check_calls(device, is_async)
    assert dist.group.WORLD.nccl_use() == (18, "", False)
    check_order_without_waiting(device)
    check_a_strided_receive(device)
    check_ddp(device)
    if kind == "fake":
        x = torch.ones(3)
        dist.barrier()
        fake_cuda.allow("kernels", 0)
        (work := dist.all_reduce(x, async_op=True)).wait()
        assert not work.is_completed()
        fake_cuda.allow("kernels")
        assert x.tolist() == [2, 2, 2] and work.is_completed()
    with pytest.raises(ValueError, match="needs its output to have"):
        dist.all_gather_single(*torch.ones(2, 3, device=device), async_op=True).wait()
    dist.destroy_process_group()


@pytest.mark.slow
@on_both
def test_calls_and_ddp(kind, fakes):
    launch_on(kind, fakes, use_the_backend, [2], kind)
