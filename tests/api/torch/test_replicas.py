"""Synchronous training gives one process's weights or raises, whatever an ordinary loop does."""

# The loops' closures are called before their variables change.
# ruff: noqa: B023

import copy
import logging
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kungfu as kf
import kungfu.horovod.torch as hvd
import kungfu.torch as kt
from kungfu.torch import optimizers
from support.checks import each_check, run_checks
from support.forking import fork_job
from support.training import Heads, adamw, compare, loss_of, sgd, weights

SMALL_BUCKETS = partial(kt.DistributedOptimizer, bucket_bytes=100)
MONITORED = optimizers.MonitorGradientVarianceOptimizer
AVERAGING = SMALL_BUCKETS, hvd.DistributedOptimizer, MONITORED
ADASUM = partial(hvd.DistributedOptimizer, op=hvd.Adasum)


@pytest.mark.slow
@each_check(__file__)
def test_two_ranks(checks):
    fork_job(run_every_check, [0, 0], checks)


def run_every_check(checks):
    run_checks(globals(), checks)


def take_steps(model, optimizer, numbers):
    for number in numbers:
        optimizer.zero_grad()
        loss_of(model, kf.rank(), number).backward()
        optimizer.step()


def used(model):
    return list(model.body.parameters())


def replace(model):
    for p in used(model):
        p.grad = p.grad.clamp(-0.01, 0.01)


def clip_by_hand(model):
    norm = sum(p.grad.data.norm().item() ** 2 for p in used(model)) ** 0.5
    for p in used(model):
        p.grad.data.mul_(0.01 / norm)


def through_numpy(model):
    (values := used(model)[0].grad.detach().numpy()).clip(-0.01, 0.01, out=values)


def clip_between_passes(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    loss_of(model, kf.rank(), 50).backward()


def in_torchscript(model):
    torch.jit.trace(lambda x: x.clamp_(-0.001, 0.001), torch.zeros(1))(used(model)[0].grad)


CLIPPINGS = [
    in_torchscript,
    lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1e9 if kf.rank() else 0.01),
    lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01),
    lambda model: kf.rank() and used(model)[1].grad.data.clamp_(-1e-9, 1e-9),
    lambda model: torch._foreach_clamp_max_([p.grad for p in used(model)], 0.0),
    lambda model: [p.grad.div_(p.grad.norm()) for p in used(model)],
    lambda model: [p.grad.mul_(p.grad) for p in used(model)],
    lambda model: [p.grad.mul_(2).sign_() for p in used(model)],
    replace,
    clip_by_hand,
    through_numpy,
    clip_between_passes,
]


def check_clipping_too_early():
    for wrap in (*AVERAGING, partial(SMALL_BUCKETS, compression="bf16")):
        model = Heads()
        for number, clip in enumerate(CLIPPINGS * 2):
            # Every clipping meets a first step, and one whose buckets are under way.
            if number <= len(CLIPPINGS):
                optimizer = wrap(sgd(model.parameters()))
            if number >= len(CLIPPINGS):
                take_steps(model, optimizer, range(2))
            before = weights(model)
            model.zero_grad(set_to_none=number % 2)
            loss_of(model, kf.rank(), 9).backward()
            clip(model)
            with pytest.raises(kf.MismatchError, match=r"optimizer.synchronize\(\)"):
                optimizer.step()
            assert torch.equal(weights(model), before)


def check_clipping_of_unusual_parameters():
    flat, late = nn.Linear(2, 2), nn.Linear(2, 2)
    flat.weight.grad, flat.bias.grad = torch.zeros(3, 2).split([2, 1])[0], None
    for model, x in [
        (nn.Embedding(4, 2, sparse=True), torch.tensor([1, 1])),
        (nn.LazyLinear(2), torch.ones(2)),
        (flat, torch.ones(2)),
        (late, torch.ones(2)),
    ]:
        first = [nn.Parameter(torch.ones(1))] if model is late else model.parameters()
        optimizer = kt.DistributedOptimizer(torch.optim.SGD(first, lr=1))
        if model is late:
            optimizer.add_param_group({"params": late.requires_grad_(False).parameters()})
            late.requires_grad_(True)
        model(x).sum().backward()
        grad = model.weight.grad
        (grad._values() if grad.is_sparse else grad).clamp_(max=0.5)
        with pytest.raises(kf.MismatchError, match=r"synchronize\(\)"):
            optimizer.step()


def check_clipping_after_synchronize():
    def loop(job, model):
        optimizer, scaler = job.wrap(sgd(model.parameters())), torch.amp.GradScaler("cpu", 4)
        for step in range(4):
            model.zero_grad()
            scaler.scale(job.mean(lambda r: loss_of(model, r, step))).backward()
            if step:
                job.synchronize(optimizer)
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        return optimizer.monitor.step if hasattr(optimizer, "monitor") else 4

    for wrap in AVERAGING:
        compare(loop, wrap)


def check_clipping_that_changes_nothing():
    def loop(job, model):
        optimizer = job.wrap(sgd(model.parameters()))
        for step in range(3):
            optimizer.zero_grad()
            job.mean(lambda r: loss_of(model, r, step)).backward()
            grad = used(model)[0].grad
            grad.mul_(torch.eye(*grad.shape, dtype=grad.dtype, device=grad.device))
            if kf.rank() == 0:  # The usual way to log the norm.
                assert nn.utils.clip_grad_norm_(model.parameters(), float("inf")) > 0
            optimizer.step()

    for wrap in AVERAGING:
        compare(loop, wrap)
    optimizer = kt.DistributedOptimizer(sgd([weight := torch.ones(1).requires_grad_()]), op="sum")
    weight.backward()
    nn.utils.clip_grad_norm_([weight], 1.5)
    with pytest.raises(kf.MismatchError, match=r"synchronize\(\)"):
        optimizer.step()


def check_unscaling_before_an_overflow_on_one_rank():
    def loop(job, model, fused):
        optimizer = job.wrap(torch.optim.SGD(model.parameters(), 0.1, fused=fused))
        scaler = torch.amp.GradScaler("cpu", 4)
        for step in range(4):
            optimizer.zero_grad()
            factors = [1, float("inf") if step == 2 else 1]
            scaler.scale(job.mean(lambda r: loss_of(model, r, step) * factors[r])).backward()
            scaler.unscale_(optimizer)
            assert used(model)[0].grad.norm() != 0
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2 or hasattr(optimizer, "monitor")  # Its scales are local.

    for fused in (False, True):
        for wrap in AVERAGING:
            compare(loop, wrap, fused)


def check_gradients_from_autograd_grad():
    def gradients(model, loss):
        return zip(used(model), torch.autograd.grad(loss, used(model)), strict=True)

    def loop(job, model):
        optimizer = job.wrap(sgd(model.parameters()))
        for step in range(4):
            for p, grad in gradients(model, job.mean(lambda r: loss_of(model, r, step))):
                assert step % 2 or grad.norm() > 0
                p.grad = grad
                assert p.grad.norm() > 0
            for p, grad in gradients(model, job.mean(lambda r: loss_of(model, r, step + 9))):
                p.grad += grad
            optimizer.step()

    for wrap in AVERAGING:
        compare(loop, wrap)
        for prepare in (lambda g: g, lambda g: g.detach().clone(), lambda g: g / 2):
            optimizer = wrap(sgd((model := Heads()).parameters()))
            for _ in range(2):
                for p, grad in gradients(model, loss_of(model, kf.rank(), 0)):
                    p.grad = prepare(grad)
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                with pytest.raises(kf.MismatchError, match=r"synchronize\(\)"):
                    optimizer.step()
                with optimizer.own_gradients():
                    optimizer.step()


def check_drift_in_a_run_of_one_step():
    for wrap in AVERAGING:
        optimizer = wrap(sgd((model := Heads()).parameters()))
        loss_of(model, kf.rank(), 0).backward()
        optimizer.synchronize()
        used(model)[0].grad.add_(kf.rank())
        with pytest.raises(kf.MismatchError, match="drifted apart"):
            optimizer.step()


def check_samplers_that_differ():
    for wrap in (*AVERAGING, ADASUM):
        optimizer = wrap(sgd((model := Heads()).parameters()))
        for length, seed in [(8, kf.rank()), (8 + kf.rank(), 0)]:
            sampler = kt.ShardSampler(range(length), shuffle=True, seed=seed)
            with pytest.raises(kf.MismatchError, match="same data and seed"):
                take_steps(model, optimizer, sampler)
        if kf.rank() == 0:
            assert len(list(sampler)) == 4
        take_steps(model, optimizer, [0])
        take_steps(model, optimizer, kt.ShardSampler(range(4), shuffle=True))


def check_clipping_on_purpose():
    for wrap in AVERAGING:
        weight = torch.zeros(1, requires_grad=True)
        optimizer = wrap(torch.optim.SGD([weight], lr=1))
        (weight * [0.5, 9][kf.rank()]).backward()
        with optimizer.own_gradients():
            nn.utils.clip_grad_value_([weight], 1)
        optimizer.step()
        assert weight.item() == -0.75


def check_changes_that_commute_with_the_mean():
    def loop(job, model):
        optimizer = job.wrap(sgd(model.parameters()))
        a, b, c, d = used(model)
        for step in range(4):
            loss_of(model, kf.rank(), 70).backward()
            assert a.grad.norm() > 0  # This pass is read, and then discarded.
            model.zero_grad(set_to_none=step % 2)
            job.mean(lambda r: loss_of(model, r, step)).backward()
            a.grad /= 4
            a.grad.data *= torch.eye(7, 5)
            b.grad = 0.5 * b.grad / 3
            b.grad[0] = 0
            c.grad.data.add_(c.data, alpha=0.1)
            torch._foreach_mul_([c.grad, d.grad], 2.0)
            if kf.rank() == 0:  # Reading on one rank, also in ways that look like writing.
                assert a.grad.numpy().any() and d.grad.data_ptr() and copy.deepcopy(b.grad).any()
            optimizer.step()

    for wrap in AVERAGING:
        compare(loop, wrap)
    optimizer = optimizers.SynchronousSGDOptimizer(sgd((model := Heads()).parameters()), None)
    loss_of(model, kf.rank(), 0).backward()
    used(model)[0].grad.add_(1)  # A sum would add it once for each rank.
    with pytest.raises(kf.MismatchError, match=r"synchronize\(\)"):
        optimizer.step()


def check_that_no_sum_is_summed_again():
    def loop(job, model, synchronizes):
        both = [job.wrap(sgd(part.parameters()), None) for part in (model, model.body)]
        for step in range(5):
            if step != 3:
                model.zero_grad(set_to_none=step != 2)
            job.mean(lambda r: loss_of(model, r, step)).backward()
            for optimizer in both * synchronizes:
                job.synchronize(optimizer)
                torch.autograd.grad(loss_of(model, 0, 0), used(model)[:1])
            for optimizer in both:
                optimizer.step()

    for synchronizes in (False, True):
        compare(loop, optimizers.SynchronousSGDOptimizer, synchronizes, divisor=1)


def check_gradients_too_large_for_fp16():
    for wrap in (
        partial(kt.DistributedOptimizer, compression="fp16"),
        partial(hvd.DistributedOptimizer, compression=hvd.Compression.fp16),
    ):
        optimizer = wrap(torch.optim.SGD([weight := torch.zeros(2, requires_grad=True)], lr=1))
        for slope in (1, 1e5, 1):
            optimizer.zero_grad()
            (weight.sum() * slope * (1 + kf.rank())).backward()
            optimizer.step()
        assert weight.tolist() == [-150003] * 2


def check_kept_gradients():
    def through_data(grad):
        (kept := torch.empty(0, dtype=grad.dtype)).data = grad
        return kept

    def loop(job, model, keep, to_none, is_early):
        optimizer, history = job.wrap(sgd(model.parameters())), []
        for step in range(6):
            optimizer.zero_grad(set_to_none=to_none)
            job.mean(lambda r: loss_of(model, r, step)).backward()
            if is_early and step > 1:
                history += [keep(p.grad) for p in used(model)[1:3]]
            optimizer.step()
            if not is_early and step > 1:
                history += [keep(p.grad) for p in used(model)[1:3]]
        return history

    views = torch.detach, lambda g: g.data, lambda g: g.view(-1)[1:], lambda g: g.numpy()
    for keep in (*views, lambda g: g, torch.from_dlpack, through_data):
        for wrap in (SMALL_BUCKETS, partial(SMALL_BUCKETS, predivide=2), MONITORED):
            for to_none, is_early in [(True, False), (False, False), (True, True), (False, True)]:
                compare(loop, wrap, keep, to_none, is_early)


def check_that_kept_gradients_hold_no_more_than_one_bucket():
    optimizer, history = kt.DistributedOptimizer(sgd((model := Heads()).parameters())), []
    with mock.patch.object(kf, "empty", side_effect=kf.empty) as allocations:
        for step in range(9):
            take_steps(model, optimizer, [step])
            assert step > 4 or allocations.call_count == 2
            history += [used(model)[1].grad.detach()] * (step >= 4)
    assert allocations.call_count == 3


def check_different_starts():
    for wrap in (*AVERAGING, ADASUM):
        torch.manual_seed(kf.rank())
        model = nn.Linear(5, 3)
        optimizer, before = wrap(sgd(model.parameters()), model.named_parameters()), weights(model)
        model(torch.ones(5)).sum().backward()
        with pytest.raises(kf.MismatchError, match=r"(?s)different weights.*broadcast_parameters"):
            optimizer.step()
        assert torch.equal(weights(model), before)
        kt.broadcast_parameters(model)
        optimizer.step()
        assert kf.consensus(weights(model))

    model = Heads()
    model.body[0].requires_grad_(False).bias += kf.rank()
    optimizer = kt.DistributedOptimizer(sgd(model.heads.parameters()), model.named_parameters())
    with pytest.raises(kf.MismatchError, match="differ in the frozen parameters"):
        take_steps(model, optimizer, [0])

    plain = adamw((model := Heads()).parameters())
    if kf.rank() == 0:
        take_steps(model, plain, [0])
    kt.broadcast_parameters(model)
    with pytest.raises(kf.MismatchError, match="broadcast_optimizer_state"):
        take_steps(model, kt.DistributedOptimizer(plain), [1])


def check_parameters_in_another_order_on_each_rank():
    def loop(job, model):
        parameters = list(model.parameters())[:: 1 if kf.rank() else -1]
        with torch.inference_mode():
            parameters.append(torch.ones(2))
        optimizer = job.wrap(sgd(parameters), model.named_parameters())
        for step in range(3):
            job.mean(lambda r: loss_of(model, r, step)).backward()
            optimizer.step()

    compare(loop, kt.DistributedOptimizer)


def check_different_options():
    adaptive = partial(optimizers.AdaptiveSGDOptimizer, change_step=1)
    for wrap in (*AVERAGING, adaptive):
        for key, value, text in [
            ("lr", 0.5, "learning rates"),
            ("lr", torch.tensor(0.5), "learning rates"),
            ("betas", (0.9, 0.5), "betas"),
            ("weight_decay", 0, "weight_decay"),
        ]:
            optimizer = wrap(adamw((model := Heads()).parameters()))
            take_steps(model, optimizer, range(3))
            if kf.rank():
                optimizer.param_groups[0][key] = value
            with pytest.raises(kf.MismatchError, match=text):
                take_steps(model, optimizer, [3])
            assert kf.consensus(weights(model))


def check_drift_in_mid_run():
    def local_step(model, optimizer):
        loss_of(model, kf.rank(), 9).backward()
        with optimizer.skip_synchronize():
            optimizer.step()

    for disturb, text in [
        (lambda model, _: used(model)[3].data.add_(kf.rank() / 1000), "differ in body.2.bias"),
        (lambda m, o: o.state[used(m)[0]]["momentum_buffer"].mul_(kf.rank()), "optimizer state"),
        (local_step, "skip_synchronize"),
    ]:
        model = Heads()
        optimizer = kt.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
        take_steps(model, optimizer, range(2))
        disturb(model, optimizer)
        with pytest.raises(kf.MismatchError, match=f"(?s)drifted apart.*{text}"):
            take_steps(model, optimizer, range(2))
        kt.broadcast_parameters(model)
        kt.broadcast_optimizer_state(optimizer)
        take_steps(model, optimizer, range(2))
    with pytest.raises(kf.MismatchError, match="drifted apart"):
        for _ in range(16):
            local_step(model, optimizer)
    optimizer.check_replicas = False
    take_steps(model, optimizer, range(2))
    assert not kf.consensus(weights(model))


def check_one_element_of_a_large_parameter():
    for handle, most_steps in [(torch.detach, 1), (lambda weight: weight.data, 100)]:
        weight = torch.ones(500, 400).T.requires_grad_()
        optimizer = kt.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
        optimizer.step()
        if kf.rank():
            handle(weight)[-1, -1] = -1
        with pytest.raises(kf.MismatchError, match="drifted apart"):
            for _ in range(most_steps):
                optimizer.step()


def check_ranks_that_round_differently():
    def loop(job, model):
        optimizer = job.wrap(sgd(model.parameters()))
        for step in range(12):
            optimizer.zero_grad()
            job.mean(lambda r: loss_of(model, r, step)).backward()
            optimizer.step()
            if kf.rank() and step < 4:
                used(model)[0].data.nextafter_(torch.tensor(9.0))

    with mock.patch.object(logging.getLogger("kungfu"), "warning") as warning:
        compare(loop, SMALL_BUCKETS)
    assert ["round differently" in call.args[0] for call in warning.call_args_list] == [True]


def check_drift_while_and_after_a_rank_has_joined():
    optimizer = kt.DistributedOptimizer(sgd((model := Heads()).parameters()))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    with pytest.raises(kf.MismatchError, match=r"(?s)learning rates.*join\(\)"):
        for _ in range(2):
            for step in range(2 + kf.rank()):
                take_steps(model, optimizer, [step])
                scheduler.step()
            kt.join(model)


def check_layers_that_are_frozen_under_local_sgd():
    for ending in ("synchronize_weights", "averaged", "more steps", "resume", "new optimizer"):
        model = nn.ParameterList([torch.zeros(1), torch.zeros(1)])

        def make(parameters):
            return optimizers.LocalSGDOptimizer(torch.optim.SGD(parameters, lr=1), period=4)

        def train(steps):
            for _ in range(steps):
                optimizer.zero_grad()
                (-(1 + kf.rank()) * sum(model)).backward()
                optimizer.step()

        optimizer = make(model)
        train(2)
        model[0].requires_grad_(False)
        train(1)
        if ending == "resume":
            state, optimizer = optimizer.state_dict(), make(model)
            optimizer.load_state_dict(state)
        elif ending == "new optimizer":
            optimizer = make([model[1]])
        if ending in ("more steps", "resume"):
            train(1)
        elif ending == "averaged":
            with optimizer.averaged(model):
                assert weights(model).tolist() == [3, 4.5]
            assert model[0].item() == 2 + 2 * kf.rank()
            continue
        else:
            optimizer.synchronize_weights(model)
        assert model[0].item() == 3


def check_ranks_that_train_different_layers():
    for wrap in (partial(optimizers.LocalSGDOptimizer, period=1), ADASUM):
        model = nn.ParameterList([torch.zeros(1), torch.zeros(1)])
        model[kf.rank()].requires_grad_(False)
        with pytest.raises(kf.MismatchError, match="over the parameters"):
            wrap(torch.optim.SGD(model, lr=1)).step()


def check_buffers_of_any_layout_are_averaged():
    model, own = nn.Linear(1, 1), torch.eye(2)[kf.rank()]
    model.register_buffer("sparse", own.to_sparse())
    model.register_buffer("expanded", own.clone().expand(3, 2))
    optimizers.LocalSGDOptimizer(sgd(model.parameters())).synchronize_weights(model)
    assert_close((model.sparse.to_dense(), model.expanded[2]), [torch.full((2,), 0.5)] * 2)
