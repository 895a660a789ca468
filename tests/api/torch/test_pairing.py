"""Calls made for one layer, gradient or metric never pair with those made for another."""

import copy
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import kungfu as kf
import kungfu.horovod.torch as hvd
import kungfu.torch as kt
from support.checks import each_check, run_checks
from support.disturbing import launch, resize
from support.forking import fork_job


@each_check(__file__)
def test_two_ranks(checks):
    fork_job(run_every_check, [0, 0], checks)


@pytest.mark.slow
def test_a_joiner_that_made_its_objects_at_another_time(tmp_path):
    launch(growing_job, ["-np", "2", "-min-np", "1"], str(tmp_path))
    assert len(list(tmp_path.glob("passed *"))) == 3


def growing_job(folder):
    model = nn.Sequential(nn.Linear(1, 1), kt.SyncBatchNorm(1))
    local = nn.ParameterList([torch.zeros(1), torch.zeros(1)])
    optimizer = kt.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1, momentum=0.5))
    other = kt.optimizers.LocalSGDOptimizer(torch.optim.SGD(local, lr=1), period=4)
    state = kt.elastic.State(model, optimizer, local=local, other=other, step=0)

    @kf.elastic.run
    def train(state):
        probe = copy.deepcopy(kt.SyncBatchNorm(1, momentum=1))  # Survivors make it again.
        while state.step < 4:
            local[0].requires_grad_(state.step < 1)
            model.zero_grad(), local.zero_grad()
            (model(probe(rows())).sin().sum() - (1 + kf.rank()) * sum(local)).backward()
            optimizer.step(), other.step()
            state.step += 1
            state.commit()
            if state.step == 2 and kf.size() == 2:
                resize(3, state.commit)
        assert probe.running_mean == 101 and kf.consensus(local[0])
        model[0].bias.data += kf.rank() == 2
        with pytest.raises(kf.MismatchError, match="ranks 0 and 2 differ"):
            optimizer.step()
        Path(folder, f"passed {kf.rank()}").touch()

    train(state)


def run_every_check(checks):
    run_checks(globals(), checks)


def rows():
    return (torch.tensor([[0.0], [2.0]]) + 100 * kf.rank()).requires_grad_()


def check_different_layers():
    original = kt.SyncBatchNorm(1)
    for make in [
        lambda: [kt.SyncBatchNorm(1), hvd.SyncBatchNorm(1)],
        lambda: [original, copy.deepcopy(original)],
        lambda: pickle.loads(pickle.dumps([kt.SyncBatchNorm(1), kt.SyncBatchNorm(1)])),
        lambda: kt.SyncBatchNorm.convert(nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1))),
    ]:
        layers = make()
        for steps in range(2):  # Before their first use, and after it.
            with pytest.raises(kf.MismatchError, match="SyncBatchNorm"):
                layers[kf.rank()](rows())
            assert [layer.num_batches_tracked for layer in layers] == [steps] * 2
            outputs = [layer(rows()) for layer in layers]
        with pytest.raises(kf.MismatchError, match=r"gradient of .* SyncBatchNorm"):
            outputs[kf.rank()].sum().backward()
    twice = [original(rows()) for _ in range(2)]
    with pytest.raises(kf.MismatchError, match=r"gradient of .* SyncBatchNorm"):
        twice[kf.rank()].sum().backward()


def check_a_rank_that_has_made_more_layers():
    for _ in range(1 + 2 * kf.rank()):
        layer = kt.SyncBatchNorm(1, momentum=1)
    spare = kf.rank() and copy.deepcopy(layer)
    del spare
    (layer := pickle.loads(saved := pickle.dumps(layer)))(rows()).sum().backward()
    assert layer.running_mean == 51
    # A saved model names these classes, as it did in the first release, so they cannot move.
    assert re.findall(rb"kungfu[\w.]*", saved) == [b"kungfu.torch._batch_norm"]
    assert b"SyncBatchNorm" in saved and b"_Shared" in saved


def check_gradients_of_different_calls():
    for call in [
        kt.all_reduce,
        kt.all_gather,
        kt.broadcast,
        kt.reduce_scatter,
        kt.all_to_all,
        hvd.allreduce,
        hvd.allgather,
        lambda x: hvd.allreduce(x, name="same"),
    ]:
        results = [call(rows()) for _ in range(2)]
        with pytest.raises(kf.MismatchError, match="the gradient of call"):
            results[kf.rank()].sum().backward()
    y = kt.all_reduce(x := rows())
    with pytest.raises(kf.MismatchError):
        y.sum().backward() if kf.rank() else kt.all_reduce(x)


def check_that_counts_agree_after_uneven_work():
    layer = kt.SyncBatchNorm(1)
    for _ in range(3 * kf.rank()):
        kt.all_reduce(layer(rows())).sum().backward()
    kt.join()
    kt.all_reduce(rows() if kf.rank() else rows().detach())
    kt.all_reduce(layer(x := rows()) + x).sum().backward()
    torch.testing.assert_close(x.grad, torch.full((2, 1), 2.0))


def check_that_join_copies_running_statistics():
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD((layer := hvd.SyncBatchNorm(1)).parameters())
    )
    for _ in range(1 + kf.rank()):
        layer(rows()).sum().backward()
        optimizer.step()
    hvd.join()
    assert layer.running_mean.item() == pytest.approx(5.1 * 0.9 + 10.1)


def check_different_states_and_metrics():
    optimizer = torch.optim.SGD([rows()], lr=1)
    things = torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.amp.GradScaler("cpu")
    with pytest.raises(kf.MismatchError, match=r"StepLR.*GradScaler"):
        kt.broadcast_state(things[kf.rank()])
    with pytest.raises(kf.MismatchError):
        kt.average_metrics(1.0) if kf.rank() else kt.all_reduce(torch.ones(2).double())
