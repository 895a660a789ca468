"""kungfu.torch and hvd.elastic, in a job that is resized and whose workers are killed."""

import gc
from itertools import groupby
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import kungfu as kf
import kungfu.horovod.torch as hvd
import kungfu.torch as kt
from support.checks import each_check, run_checks
from support.disturbing import die_once, launch, resize
from support.forking import fork_job
from support.states import (
    commit_number,
    roll_back,
    sync,
)

EPOCHS = 3


def make_data(count):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return TensorDataset(x, (x.sum(1) > 0).long(), torch.arange(count))


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2)).double()


def make_training(seed):
    model = make_model(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5, 7], 0.5)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}


def take_step(x, y, weight, model, optimizer, scheduler, scaler):
    scaler.scale(nn.functional.cross_entropy(model(x), y) * weight).backward()
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    optimizer.zero_grad()


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.slow
def test_training_through_resizes_and_crashes_equals_one_process(tmp_path):
    launch(both_front_ends, ["-np", "2", "-min-np", "1"], str(tmp_path))
    assert len(list(tmp_path.glob("passed *"))) == 3


def both_front_ends(folder):
    gc.freeze()
    with_kungfu(folder)
    with_horovod(folder)


def with_kungfu(folder):
    # An epoch's last step has one sample, so some ranks have none.
    data, parts = make_data(17), make_training(kf.rank())
    kt.DistributedOptimizer(parts["optimizer"], parts["model"].named_parameters(), bucket_bytes=64)
    sampler = kf.elastic.Sampler(data, global_batch=8)
    loader = DataLoader(data, batch_sampler=sampler, num_workers=1, persistent_workers=True)
    state = kt.elastic.State(**parts, sampler=sampler, steps=[])
    state.checkpoint_to(Path(folder, "checkpoints"))

    @kf.elastic.run
    def train(state):
        while sampler.epoch < EPOCHS:
            for x, y, indices in sampler.steps(loader):
                state.steps.append(kf.all_gather_object(indices.tolist()))
                if len(state.steps) == 7:
                    die_once(folder, "while the others have buckets under way", 0)
                take_step(x, y, sampler.weight, **parts)
                state.commit()
                if len(state.steps) == 2:
                    resize(3, state.commit)
        state.commit(checkpoint=True)
        assert kf.consensus(flat(state.model))
        return True

    if not train(state):
        return
    assert [size for size, _ in groupby(map(len, state.steps))] == [2, 3, 2]
    batches = [sorted(index for share in step for index in share) for step in state.steps]
    alone = make_training(0)
    for epoch in range(EPOCHS):
        steps = batches[3 * epoch : 3 * epoch + 3]
        assert sorted(index for step in steps for index in step) == list(range(17))
        assert list(map(len, steps)) == [8, 8, 1]
        for batch in steps:
            take_step(*data[batch][:2], 1, **alone)
    resumed = kt.elastic.State(**make_training(9), sampler=kf.elastic.Sampler(17, local_batch=1))
    resumed.load_checkpoint(Path(folder, "checkpoints"))
    for each in (state, resumed):
        assert_close(flat(each.model), flat(alone["model"]), rtol=1e-9, atol=1e-9)
        assert_close(each.optimizer.state_dict()["state"], alone["optimizer"].state_dict()["state"])
        assert each.scheduler.state_dict() == alone["scheduler"].state_dict()
        assert each.scaler.state_dict() == alone["scaler"].state_dict()
    Path(folder, f"passed kungfu {kf.rank()}").touch()


def with_horovod(folder):
    hvd.init()
    data, model = make_data(23), make_model(hvd.rank())
    sampler = hvd.elastic.ElasticSampler(data)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0, steps=[])
    state.unkept, resets, first = lambda: None, [], hvd.ProcessSet([0])
    state.register_reset_callbacks([lambda: resets.append(hvd.size())])

    @hvd.elastic.run
    def train(state):
        sampler.set_epoch(state.epoch)
        assert first.process_set_id is None
        if hvd.size() > 1:
            hvd.add_process_set(first)
        for number, (x, y, indices) in enumerate(DataLoader(data, 2, sampler=sampler)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            state.steps.append(hvd.allgather(indices).tolist())
            sampler.record_batch(number, 2)
            if len(state.steps) == 3:
                die_once(folder, "two steps after a commit", 0)
            if len(state.steps) % 3 == 1:
                state.commit()
            state.check_host_updates()

    train(state)
    assert resets == [1] and list(map(len, state.steps)) == [4, *[2] * 9, 1]
    assert sorted(index for step in state.steps for index in step) == list(range(23))
    alone = make_model(0)
    plain = torch.optim.SGD(alone.parameters(), 0.1, momentum=0.9)
    for batch in state.steps:
        plain.zero_grad()
        nn.functional.cross_entropy(alone(data[batch][0]), data[batch][1]).backward()
        plain.step()
    assert_close(flat(model), flat(alone), rtol=1e-9, atol=1e-9)
    Path(folder, "passed horovod").touch()


@each_check(__file__)
def test_states_on_two_ranks(checks):
    fork_job(all_checks, [0, 0], checks)


def all_checks(checks):
    run_checks(globals(), checks)


def check_a_rollback_forgets_the_failed_step():
    parts, (x, y, _) = make_training(kf.rank()), make_data(4).tensors
    state = kt.elastic.State(**parts, noise=kf.elastic.PerRank(torch.default_generator))
    kf.elastic.run(lambda state: None)(state)
    drawn, before = torch.rand(2), flat(state.model)
    assert kf.consensus(before) and not kf.consensus(drawn)
    take_step(x, y, 1, **parts)
    after = flat(state.model)
    state.scaler.scale(state.model(x).sum()).backward()
    state.scaler.unscale_(state.optimizer)
    roll_back(state)
    assert torch.equal(flat(state.model), before) and torch.equal(torch.rand(2), drawn)
    take_step(x, y, 1, **parts)
    assert torch.equal(flat(state.model), after)


def check_what_an_algorithm_keeps_apart():
    model, (x, _, _) = make_model(kf.rank()), make_data(4).tensors
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    state = hvd.elastic.TorchState(model, hvd.DistributedOptimizer(optimizer, op=hvd.Adasum))
    state.sync()
    model(x[kf.rank()]).sum().backward()
    optimizer.step()
    state.sync()
    assert kf.consensus(flat(model))
    assert not kf.consensus(optimizer.state[model[0].weight]["momentum_buffer"])


def check_a_subclass_of_horovods_state():
    class Custom(hvd.elastic.ObjectState):
        def save(self):
            self.saved = self.value
            super().save()

        def restore(self):
            self.value = self.saved

        def sync(self):
            self.value = hvd.broadcast_object(self.value)
            super().sync()

    state = Custom(step=hvd.rank())
    state.value = hvd.rank() + 10
    sync(state, 1)
    state.value = None
    roll_back(state)
    assert state.value == 10, "a loss before the first commit goes back to what was handed over"
    state.commit()
    state.step = state.value = None
    roll_back(state)
    assert (state.step, state.value, commit_number(state)) == (0, 10, 1)


def check_horovods_sampler():
    sampler = hvd.elastic.ElasticSampler(range(7), shuffle=False)
    assert list(sampler) == [[0, 2, 4, 6], [1, 3, 5, 0]][hvd.rank()]
    sampler.record_batch(0, 3)
    assert len(sampler) == 4
    sampler.load_state_dict(sampler.state_dict())
    sampler.set_epoch(0)
    assert list(sampler) == [6]
    sampler.set_epoch(0)
    assert len(list(sampler)) == 4
