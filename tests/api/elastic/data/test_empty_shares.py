"""Steps in which some ranks have no samples, against one process that has them all."""

import copy
import gc
import math
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import kungfu as kf
import kungfu.torch as kt
from support.checks import each_check, run_checks
from support.disturbing import die_once, launch
from support.forking import fork_job
from support.states import (
    roll_back,
)
from support.training import adamw, assert_trained_alike

PLAIN_CALL = nn.Module.__call__
_random = torch.Generator().manual_seed(0)
X = torch.randn(5, 2, 3, generator=_random, dtype=torch.float64)
Y = torch.randn(5, generator=_random, dtype=torch.float64)
TOKENS = torch.randint(7, (5, 4), generator=_random)


@pytest.mark.slow
@each_check(__file__)
def test_any_model_and_loss_gives_the_weights_of_one_process(checks):
    outputs = fork_job(all_checks, [0, 0, 0], checks)
    assert not any("cannot show when a gradient changes" in output for output in outputs)


@pytest.mark.slow
def test_a_crash_while_a_share_is_empty(tmp_path):
    launch(crash, ["-np", "2", "-min-np", "1", "-replace=false"], str(tmp_path))
    assert (tmp_path / "passed").exists()


def crash(folder):
    """The survivor has no share of the step that fails, and all of it when that is repeated."""
    gc.freeze()
    torch.set_default_dtype(torch.float64)
    model, alone = make(Refusing), make(Refusing)
    sampler = kf.elastic.Sampler(3, global_batch=2, shuffle=False)

    def take_step(model, optimizer, indices, weight):
        optimizer.zero_grad()
        (mean_loss(model, X[indices], Y[indices]) * weight).backward()
        optimizer.step()

    @kf.elastic.run
    def train(state):
        steps = sampler.steps()
        for indices in steps:
            if sampler.total == 1:
                die_once(folder, "in the last step", 0)
            take_step(model, state.optimizer, indices, sampler.weight)
            state.commit()

    train(kt.elastic.State(model, kt.DistributedOptimizer(adamw(model.parameters())), s=sampler))
    optimizer = adamw(alone.parameters())
    for indices in ([0, 1], [2]):
        take_step(alone, optimizer, indices, 1)
    assert_trained_alike(model, alone)
    assert nn.Module.__call__ is PLAIN_CALL
    Path(folder, "passed").touch()


def all_checks(checks):
    torch.set_default_dtype(torch.float64)
    run_checks(globals(), checks)


class Net(nn.Module):
    """`s` is a learnt log variance."""

    def __init__(self, *body):
        super().__init__()
        self.body, self.s = nn.Sequential(*body), nn.Parameter(torch.tensor(0.3))
        self.head = nn.Linear(6, 1)

    def forward(self, x):
        x = self.body(x)
        return self.head(x.view(len(x), -1)).squeeze(1)


class Refusing(Net):
    def forward(self, x):
        if not len(x):
            raise ValueError("batch_size has to be defined and > 0")
        return super().forward(x)


class RefusingLate(Net):
    def forward(self, x):
        x = self.body(x)
        return self.head(x.reshape(-1, x.numel() // len(x))).squeeze(1)


def make(kind, *body):
    torch.manual_seed(0)
    model = kind(*body)
    kt.broadcast_parameters(model)
    return model


def mean_loss(model, x, y):
    return functional.mse_loss(model(x), y) * torch.exp(-model.s) + model.s


def weighted(loss_of):
    return lambda model, x, y, weight: loss_of(model, x, y) * weight


def compare(model, loss_of, *, x=X, batch=2, passes=1, has_loader=True, convert=None, **options):
    """With 3 ranks, one has no share of any step, and two have none of an epoch's last."""
    alone, data = copy.deepcopy(model), TensorDataset(x, Y[: len(x)], torch.arange(len(x)))
    model = convert(model) if convert else model
    sampler, rows = kf.elastic.Sampler(data, global_batch=batch, shuffle=False), []

    def shares():
        loader = DataLoader(data, batch_sampler=sampler) if has_loader else None
        for share in sampler.steps(loader):
            *inputs, indices = share if has_loader else data[share]
            rows.extend(indices.tolist())
            yield *inputs, None if options.get("op") == "sum" else sampler.weight

    def wholes():
        return ((*data[start : start + batch][:2], 1) for start in range(0, len(x), batch))

    def train(model, optimizer, batches):
        scaler, step = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=2), 0
        for _ in range(2):
            for each in batches():
                scaler.scale(loss_of(model, *each)).backward()
                if (step := step + 1) % passes == 0:
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()

    train(model, kt.DistributedOptimizer(adamw(model.parameters()), **options), shares)
    train(alone, adamw(alone.parameters()), wholes)
    assert_trained_alike(model, alone, 1e-6)
    assert_close(dict(model.named_buffers()), dict(alone.named_buffers()))
    assert sorted(chain(*kf.all_gather_object(rows))) == sorted([*range(len(x))] * 2)
    assert nn.Module.__call__ is PLAIN_CALL and not torch.overrides.has_torch_function([X])


def check_a_learnt_term_of_the_loss():
    for kind in (Net, Refusing):
        for has_loader in (True, False):
            compare(make(kind), weighted(mean_loss), has_loader=has_loader)
        compare(make(kind), weighted(mean_loss), passes=2, bucket_bytes=8)


def check_a_module_counts_one_call_for_a_step():
    class Annealed(Refusing):
        def __init__(self):
            super().__init__()
            self.scale = 1.0

        def forward(self, x):
            self.scale *= 0.5
            return super().forward(x) * self.scale

    compare(make(Annealed), weighted(mean_loss), batch=4)


def check_losses_that_have_no_value_for_no_rows():
    def of_each(model, x, y):
        return (model(x.view(len(x), -1)) - y).square()

    for loss_of in (
        lambda model, *batch: of_each(model, *batch).max() * model.s.exp(),
        lambda model, *batch: of_each(model, *batch).mean().log() * model.s,
        lambda model, *batch: (of_each(model, *batch).mean() * model.s.exp()).sqrt(),
        lambda model, *batch: of_each(model, *batch).sum() / len(batch[0]) * model.s.exp(),
    ):
        compare(make(Net), weighted(loss_of), batch=1)


def check_a_penalty_outside_the_weight_counts_on_every_rank():
    def loss_of(model, x, y, weight):
        error = (model(x) - y).square().sum() / len(x)
        return error * torch.exp(-model.s) * weight + model.s + model.head.weight.square().mean()

    compare(make(Refusing), loss_of)


def check_sums_need_no_weight():
    def loss_of(model, x, y, _):
        return ((model(x) - y).square() * torch.exp(-model.s) + model.s).sum()

    for kind in (Net, Refusing):
        compare(make(kind), loss_of, op="sum")


def check_batch_norm_sees_only_real_rows():
    for kind in (Net, Refusing, RefusingLate):
        model = make(kind, nn.Linear(3, 3), nn.BatchNorm1d(2, momentum=None), nn.Tanh())
        compare(model, weighted(mean_loss), convert=kt.SyncBatchNorm.convert)


def check_buffers_follow_the_steps_but_not_made_up_rows():
    for kind in (Refusing, RefusingLate):
        normed = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))
        compare(make(kind, normed), weighted(mean_loss))

    class Averaging(nn.Module):
        def forward(self, x):
            self.mean.lerp_(x.sum() / x.numel(), 1 / len(x))
            return x

    layer = Averaging()
    layer.register_buffer("mean", torch.tensor(5.0))
    for indices in kf.elastic.Sampler(1, global_batch=1).steps():
        assert layer(X[indices]).shape == (len(indices), 2, 3)
        assert (layer.mean == 5) == (not indices)


def check_a_layer_that_no_real_row_reaches_is_untouched():
    class Routing(Refusing):
        def forward(self, x):
            is_real = len(x) and bool(x.std() > 0)
            return self.head((x if is_real else self.body(x)).flatten(1)).squeeze(1)

    compare(make(Routing, nn.Linear(3, 3)), weighted(mean_loss), bucket_bytes=8)


class Language(nn.Module):
    """Like GPT-2, it takes keywords, refuses no rows, and returns its own loss in a mapping."""

    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.out = nn.Embedding(7, 4), nn.GRU(4, 4), nn.Linear(4, 7)

    def forward(self, *, tokens, lengths):
        assert tokens.shape[0] > 0
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(tokens), lengths, batch_first=True)
        hidden = self.rnn(packed)[1][0]
        logits = self.out(hidden)
        return {"logits": logits, "loss": functional.cross_entropy(logits, tokens[:, 0])}


def check_a_model_that_computes_its_own_loss():
    def loss_of(model, tokens, _):
        result = model(tokens=tokens, lengths=torch.full([len(tokens)], 4))
        assert result["logits"].shape == (len(tokens), 7)
        return result["loss"]

    compare(make(Language), weighted(loss_of), x=TOKENS)


def check_recomputation():
    for is_reentrant in (False, True):

        def loss_of(model, x, y, is_reentrant=is_reentrant):
            x = x.clone().requires_grad_()
            return functional.mse_loss(checkpoint(model, x, use_reentrant=is_reentrant), y)

        for kind in (Net, Refusing):
            compare(make(kind, nn.Linear(3, 3), nn.Tanh()), weighted(loss_of))


def check_metrics_and_gradients_that_the_script_reduces_itself():
    model, data = make(Refusing), TensorDataset(X, Y)
    expected = torch.autograd.grad((model(X) - Y).square().sum(), model.head.weight)[0]
    sampler, own = kf.elastic.Sampler(data, global_batch=2), SimpleNamespace(sum=0, least=math.inf)
    for x, y in sampler.steps(DataLoader(data, batch_sampler=sampler)):
        (model(x) - y).square().sum().backward()
        with torch.no_grad():
            own.sum += functional.mse_loss(model(x), y).item() * len(y)
            own.least = min(own.least, (model(x) - y).square().min().item())
    assert_close(kf.all_reduce(model.head.weight.grad), expected)
    errors = (model(X) - Y).square().detach()
    assert kf.all_reduce(np.float64(own.sum)) == pytest.approx(errors.sum().item())
    assert kf.all_reduce(np.float64(own.least), op="min") == pytest.approx(errors.min().item())


def check_a_weighted_loss_can_be_averaged():
    sampler = kf.elastic.Sampler(1, global_batch=1)
    for indices in sampler.steps():
        loss = Y[indices].sum() / len(indices)
        for own in (loss * sampler.weight, sampler.weight * loss):
            assert_close(kf.all_reduce(own, op="avg"), Y[0])


def check_numpy():
    x, sampler = X.numpy(), kf.elastic.Sampler(5, global_batch=2, shuffle=False)
    for step, indices in enumerate(sampler.steps()):
        with np.errstate(invalid="ignore"):
            mean, weight = x[indices].sum(0) / len(indices), sampler.weight
        scaled = mean.copy()
        scaled *= weight
        for own in (mean * weight, weight * mean, scaled, mean * (weight / 2) * 2):
            assert_close(kf.all_reduce(own, op="avg"), x[2 * step : 2 * step + 2].mean(0))
        assert math.isfinite(float(mean[0, 0]) * weight)


def check_a_forgotten_weight_is_refused():
    for length in (4, 1):
        model, sampler = make(Net), kf.elastic.Sampler(length, global_batch=4)
        optimizer = kt.DistributedOptimizer(adamw(model.parameters()))
        with pytest.raises(ValueError, match=r"Multiply the loss by sampler\.weight"):
            for indices in sampler.steps():
                (mean_loss(model, X[indices], Y[indices]) / 2).backward()
                optimizer.step()
    for loss_of in (
        lambda x, y: (model(x) - y).square().mean() * len(x),
        lambda x, y: (model(x) - y).square().sum() + model.head.weight.mean(),
        lambda x, y: kt.all_gather(model(x) - y, concat=True).square().mean(),
    ):
        for indices in kf.elastic.Sampler(4, global_batch=4).steps():
            loss_of(X[indices], Y[indices]).backward()
            optimizer.step()


def check_a_real_mistake_still_raises_and_leaves_torch_as_it_was():
    model = make(Net)
    with pytest.raises(RuntimeError):
        for indices in kf.elastic.Sampler(1, global_batch=1).steps():
            model(TOKENS[indices].double())
    assert nn.Module.__call__ is PLAIN_CALL and X[[]].mean().isnan()
    state = kf.elastic.State(sampler=kf.elastic.Sampler(1, global_batch=1))
    state.commit()
    steps = state.sampler.steps()
    next(steps)
    roll_back(state)
    assert nn.Module.__call__ is PLAIN_CALL and X[[]].mean().isnan()
