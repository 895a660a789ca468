"""A PyTorch whose private interfaces differ gives the same results, or a clear error."""

# The loop's closure is called before its variable changes.
# ruff: noqa: B023

import logging
import warnings
from functools import partial, reduce
from unittest import mock

import pytest
import torch

import kungfu as kf
from support.forking import fork_job
from support.training import Heads, compare, loss_of, sgd

# None removes the attribute.
CHANGES = {
    "_lazy_clone": None,
    "_C._is_cow_tensor": lambda tensor: True,
    "_C._storage_Use_Count": lambda storage: 2,
    "_C._DisableTorchDispatch": None,
}


@pytest.mark.parametrize("path", CHANGES)
@pytest.mark.slow
def test_gradients_are_copied_where_they_cannot_be_watched(path):
    fork_job(train_with_a_change_on_rank_0, [0, 0], path)


def train_with_a_change_on_rank_0(path):
    """Only rank 0 has it, so the ranks also differ in when they send."""
    import kungfu.torch as kt

    def loop(job, model):
        optimizer, kept = job.wrap(sgd(model.parameters())), []
        for step in range(4):
            optimizer.zero_grad(set_to_none=step != 2)
            job.mean(lambda r: loss_of(model, r, step, "AB"[r])).backward()
            with job.on_own_gradients(optimizer):
                model.body[0].bias.grad.data.mul_(0.5)
            optimizer.step()
            kept += [model.heads["B"].bias.grad, model.body[0].bias.grad.detach()]
        return kept

    warnings.simplefilter("error")
    if kf.rank() == 0:
        *owners, name = path.split(".")
        delattr(owner := reduce(getattr, owners, torch), name)
        if CHANGES[path]:
            setattr(owner, name, CHANGES[path])
    wrap = partial(kt.DistributedOptimizer, bucket_bytes=100)
    with mock.patch.object(logging.getLogger("kungfu"), "warning") as warning:
        compare(loop, wrap)
        compare(loop, partial(wrap, predivide=2))
        optimizer = wrap(sgd((model := Heads()).parameters()))
        loss_of(model, kf.rank(), 0).backward()
        if kf.rank() == 0:
            model.body[0].bias.grad.data.clamp_(-1e-9, 1e-9)
        with pytest.raises(kf.MismatchError, match=r"synchronize\(\)"):
            optimizer.step()
    assert warning.call_count == (kf.rank() == 0)


def test_what_has_no_fallback_is_named():
    fork_job(lack_what_has_no_fallback, [0])


def lack_what_has_no_fallback():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch.nn.modules.batchnorm, "_BatchNorm")
        with pytest.raises(ImportError, match=r"needs torch\.\S*_BatchNorm, which torch 2\.\d+"):
            import kungfu.torch
    import kungfu.torch

    optimizer = sgd(Heads().parameters())
    with mock.patch.object(torch.amp.GradScaler, "step", lambda _, optimizer: optimizer.step()):
        with pytest.raises(ImportError, match="needs a GradScaler that"):
            kungfu.torch.DistributedOptimizer(optimizer)
    assert type(optimizer) is torch.optim.SGD
    kungfu.torch.DistributedOptimizer(optimizer)
