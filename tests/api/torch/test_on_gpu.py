"""Training with CUDA tensors: on the fake libraries, and on any real GPU."""

import copy
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kungfu as kf
import kungfu.horovod.torch as hvd
import kungfu.torch as kt
from kungfu.algorithms import AdaptiveSGD, LocalSGD
from support import ROOT
from support.gpus import launch_on, on_both, torch_device
from support.training import Heads, adamw, compare, loss_of, plain_loop, sgd, weights


@pytest.mark.slow
@on_both
def test_two_ranks(kind, fakes):
    launch_on(kind, fakes, train, [2], kind)


def check_the_manuals_example():
    """Under kungfu-run's default of one visible GPU."""
    from support.fake_torch_cuda import CudaAsCpu

    example = re.search(
        r"```python\n(.*?)```", (ROOT / "docs/reference/gpu.md").read_text(), re.DOTALL
    )[1]
    with CudaAsCpu():
        exec(example, names := {})
    assert (names["total"] == 4).all() and kf.nccl_use().calls == 2


def train(kind):
    device = torch_device()
    if kind == "fake":
        check_the_manuals_example()
    small_buckets = partial(kt.DistributedOptimizer, bucket_bytes=100)
    for wrap in (small_buckets, hvd.DistributedOptimizer):
        compare(plain_loop, wrap, adamw, "AB", model=Heads().to(device))
    assert kf.nccl_use().calls > 20, kf.nccl_use().problem
    halved = partial(small_buckets, compression="fp16")
    compare(plain_loop, halved, sgd, model=Heads().to(device), tolerance=1e-3)
    compare(
        scaled_accumulation, small_buckets, model=Heads(torch.float32).to(device), tolerance=1e-5
    )

    check_averaging(device)

    model = Heads().to(device)
    optimizer = kt.DistributedOptimizer(adamw(model.parameters()))
    for step in range(1 + 2 * kf.rank()):
        optimizer.zero_grad()
        loss_of(model, kf.rank(), step).backward()
        optimizer.step()
    assert kt.join(model) == 1
    assert kf.consensus(weights(model))
    assert kf.consensus(optimizer.state[model.body[0].bias]["exp_avg"])

    reference = nn.BatchNorm2d(3).to(device, torch.float64)
    layer = kt.SyncBatchNorm.convert(copy.deepcopy(reference))
    whole = torch.arange(48.0, device=device).double().sin().view(4, 3, 2, 2).requires_grad_()
    x = whole.detach().chunk(2)[kf.rank()].requires_grad_()
    layer(x).exp().sum().backward()
    reference(whole).exp().sum().backward()
    assert_close(x.grad, whole.grad.chunk(2)[kf.rank()])
    assert_close(layer.state_dict(), reference.state_dict())

    basis = torch.eye(2, device=device)
    assert_close(hvd.allreduce(basis[kf.rank()], op=hvd.Adasum), basis.sum(0))
    assert_close(hvd.allgather(basis[kf.rank()]), basis.ravel())
    before, pair = kf.nccl_use().calls, [basis.clone().T, basis[0].clone()]
    hvd.grouped_allreduce_(pair, op=hvd.Sum)
    assert_close(pair, [2 * basis, 2 * basis[0]])
    assert kf.nccl_use().calls == before + 1 and hvd.nccl_built() and kt.nccl_built()


def check_averaging(device):
    """On the device, these give what their subclasses do on NumPy arrays."""
    for kind in (LocalSGD, AdaptiveSGD):
        trained, launches = [], []
        for algorithm in (kind(2), type("OnTheHost", (kind,), {})(2)):
            model, before = Heads().to(device), kf.nccl_use().calls
            optimizer = kt.optimizers.AlgorithmOptimizer(sgd(model.parameters()), algorithm)
            for step in range(4):
                optimizer.zero_grad()
                loss_of(model, kf.rank(), step).backward()
                optimizer.step()
            with optimizer.averaged(model):
                trained.append(weights(model))
            launches.append(kf.nccl_use().calls - before)
        assert_close(*trained)
        assert launches[0] >= launches[1] + 3


def scaled_accumulation(job, model):
    optimizer = job.wrap(sgd(model.parameters()))
    scaler = torch.amp.GradScaler(weights(model).device.type, init_scale=64)
    for number in range(8):
        blowup = [1, torch.inf if number == 3 else 1]
        loss = job.mean(lambda r, n=number, by=blowup: loss_of(model, r, n) * by[r])
        scaler.scale(loss).backward()
        if number % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)
    return scaler.get_scale()
