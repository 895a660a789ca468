"""The distributed optimizer, through both front ends, against one process on all the batches."""

# The loops' closures are called before their variables change.
# ruff: noqa: B023

import copy
import gc
import io
import os
import random
import subprocess
import sys
import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import kungfu as kf
import kungfu.horovod.torch as hvd
import kungfu.torch as kt
from kungfu.collective.engine import Task
from support import BIN, ROOT
from support.checks import each_check, run_checks
from support.forking import fork_job
from support.training import (
    Heads,
    adamw,
    assert_trained_alike,
    batch,
    compare,
    loss_of,
    plain_loop,
    sgd,
    weights,
)

SMALL_BUCKETS = partial(kt.DistributedOptimizer, bucket_bytes=100)
# Reduces in one buffer, as compression and GPUs do, but without their rounding.
IN_PLACE = partial(SMALL_BUCKETS, predivide=2)
FRONT_ENDS = SMALL_BUCKETS, hvd.DistributedOptimizer
SUMMING = kt.optimizers.SynchronousSGDOptimizer


@pytest.mark.slow
@each_check(__file__)
def test_two_ranks(checks):
    fork_job(run_every_check, [0, 0], checks)


def run_every_check(checks):
    warnings.simplefilter("error")
    run_checks(globals(), checks)


def check_plain_training():
    for wrap in FRONT_ENDS:
        compare(plain_loop, wrap)
        compare(plain_loop, wrap, sgd, model=Heads(torch.float32), tolerance=1e-6)
    compare(plain_loop, SUMMING, sgd, divisor=1)
    compare(plain_loop, partial(SUMMING, op="avg"), sgd)
    compare(plain_loop, partial(hvd.DistributedOptimizer, op=hvd.Sum, groups=2), sgd, divisor=1)
    compare(plain_loop, partial(hvd.DistributedOptimizer, gradient_predivide_factor=3.0), sgd)


def check_unused_parameters():
    for wrap in FRONT_ENDS:
        model = compare(plain_loop, wrap, adamw, "AB")
        assert model.heads["C"].weight.grad is None
        assert torch.equal(weights(model.heads["C"]), weights(Heads().heads["C"]))


def check_accumulation_across_epochs():
    def loop(job, model, ending):
        optimizer, pending = job.wrap(adamw(model.parameters())), 0
        for number in range(20):
            job.mean(lambda r: loss_of(model, r, number)).backward()
            pending += 1
            is_last = number % 10 == 9
            if pending == 4 or (is_last and ending == "step early"):
                optimizer.step()
            if pending == 4 or (is_last and ending != "carry over"):
                optimizer.zero_grad()
                pending = 0

    for wrap in (*FRONT_ENDS, *(partial(w, backward_passes_per_step=4) for w in FRONT_ENDS)):
        for ending in ("step early", "zero_grad", "carry over"):
            compare(loop, wrap, ending)


def spy_on(method):
    """Counts the collectives that are made in that way."""
    return mock.patch.object(Task, method, autospec=True, side_effect=getattr(Task, method))


def check_that_reducing_begins_in_backward_and_happens_once():
    """Per step: each bucket once, from a hook, and one report. That holds for accumulation too."""
    for passes in (1, 3):
        model = Heads()
        optimizer = SMALL_BUCKETS(sgd(model.parameters()))
        for step in range(4):
            with spy_on("run_in_background") as buckets, spy_on("run") as reports:
                optimizer.zero_grad()
                for _ in range(passes):
                    loss_of(model, kf.rank(), step).backward()
                during_backward = buckets.call_count
                assert model.body[0].bias.grad.norm() > 0  # Reading spoils nothing.
                optimizer.step()
            if step >= 2:
                assert (during_backward, buckets.call_count, reports.call_count) == (3, 3, 1)


def _do_at_random(choose, model, optimizer, rank):
    parameter = choose.choice(list(model.parameters()))
    grad = parameter.grad
    match choose.randrange(14):
        case 0:
            optimizer.zero_grad(set_to_none=choose.random() < 0.5)
        case 1:
            model.zero_grad(set_to_none=choose.random() < 0.5)
        case 2:
            parameter.grad = choose.choice([None, torch.full_like(parameter, rank / 8)])
        case 3 if grad is not None:
            grad.data.clamp_(-0.01, 0.01)
        case 4 if grad is not None:
            grad.numpy()[...] *= 0.5
        case 5:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        case _:
            loss_of(model, rank, choose.randrange(99), choose.choice("AAABC")).backward()


def check_ranks_that_each_do_something_else():
    """The answer comes from one plain replica per rank, whose gradients are combined by hand."""
    eager = [partial(wrap, backward_passes_per_step=1) for wrap in (SMALL_BUCKETS, IN_PLACE)]
    for seed, wrap in enumerate([*FRONT_ENDS, IN_PLACE, *eager]):
        model, replicas = Heads(), [Heads() for _ in range(kf.size())]
        optimizer, plain = wrap(sgd(model.parameters())), [sgd(m.parameters()) for m in replicas]
        for step in range(60):
            players = [(kf.rank(), model, optimizer), *zip(range(2), replicas, plain, strict=True)]
            for rank, its_model, its_optimizer in players:
                choose = random.Random(f"{seed} {step} {rank}")
                if choose.random() < 0.7:
                    its_optimizer.zero_grad()
                with getattr(its_optimizer, "own_gradients", nullcontext)():
                    for _ in range(choose.choice([0, 1, 1, 2, 2, 3, 4])):
                        _do_at_random(choose, its_model, its_optimizer, rank)
            for twins in zip(*(replica.parameters() for replica in replicas), strict=True):
                if grads := [twin.grad for twin in twins if twin.grad is not None]:
                    for twin in twins:
                        twin.grad = sum(grads) / len(twins)
            for _, _, its_optimizer in players:
                its_optimizer.step()
            assert_trained_alike(model, replicas[0])


def check_gradients_that_the_script_keeps():
    def in_a_list(job, model):
        optimizer, kept = job.wrap(sgd(model.parameters())), []
        for step in range(4):
            model.zero_grad()
            job.mean(lambda r: loss_of(model, r, step)).backward()
            first = [parameter.grad for parameter in model.body.parameters()]
            model.zero_grad()
            job.mean(lambda r: loss_of(model, r, 10 + step)).backward()
            for parameter, grad in zip(model.body.parameters(), first, strict=True):
                parameter.grad.sub_(grad, alpha=0.5)
            optimizer.step()
            kept.append(model.body[0].weight.grad)
        return kept

    def in_one_flat_tensor(job, model):
        optimizer, flat = job.wrap(sgd(model.parameters())), torch.zeros_like(weights(model))
        parts = flat.split([parameter.numel() for parameter in model.parameters()])
        for parameter, part in zip(model.parameters(), parts, strict=True):
            parameter.grad = part.view_as(parameter)
        for step in range(4):
            flat.zero_()
            job.mean(lambda r: loss_of(model, r, step)).backward()
            with job.on_own_gradients(optimizer):
                flat.data.mul_(0.5)
            optimizer.step()
        return flat

    def under_other_names(job, model):
        optimizer = job.wrap(sgd(model.parameters()))
        loss_of(model, 0, 0).backward()
        aliases = [model.body[0].weight.grad.data, model.body[0].bias.grad.numpy()]
        for step in range(4):
            model.zero_grad(set_to_none=False)
            job.mean(lambda r: loss_of(model, r, step)).backward()
            with job.on_own_gradients(optimizer):
                for alias in aliases:
                    alias *= 0.5
            optimizer.step()
        return aliases

    for wrap in (SMALL_BUCKETS, partial(SMALL_BUCKETS, backward_passes_per_step=1), IN_PLACE):
        compare(in_a_list, wrap)
        compare(in_one_flat_tensor, wrap)
        compare(under_other_names, wrap)


def check_a_compiled_model():
    def loop(job, model):
        optimizer = job.wrap(sgd(model.parameters()))
        forward = torch.compile(model, backend="eager") if len(job.ranks) == 1 else model
        for step in range(3):
            optimizer.zero_grad()
            job.mean(lambda r: loss_of(model, r, step)).backward()
            # It is traced while gradients lie in their buckets.
            job.mean(lambda r: loss_of(forward if step else model, r, 10 + step)).backward()
            optimizer.step()

    compare(loop, partial(SMALL_BUCKETS, backward_passes_per_step=1))


def check_a_compiled_step():
    def loop(job, model):
        optimizer = job.wrap(sgd(model.parameters()))

        @torch.compile(backend="eager", disable=len(job.ranks) > 1)
        def learn(loss):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        for step in range(3):
            learn(job.mean(lambda r: loss_of(model, r, step)))

    with warnings.catch_warnings():  # The compiler itself reads the loss's `.grad`.
        warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
        compare(loop, SMALL_BUCKETS)


def check_a_parameter_in_two_optimizers():
    def loop(job, model):
        optimizers = [job.wrap(sgd(part.parameters())) for part in (model, model.body)]
        for step in range(5):
            model.zero_grad(set_to_none=step != 3)
            job.mean(lambda r: loss_of(model, r, step)).backward()
            for optimizer in optimizers[:: 1 if step % 2 else -1]:
                optimizer.step()

    compare(loop, SMALL_BUCKETS)


def check_clipping():
    def loop(job, model, skips):
        optimizer, norms = job.wrap(sgd(model.parameters()), None), []
        for step in range(4):
            optimizer.zero_grad(set_to_none=False)
            job.mean(lambda r: loss_of(model, r, step)).backward()
            job.synchronize(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.2))
            if skips:
                with job.skipping(optimizer):
                    optimizer.step()
            else:
                optimizer.step()
        return norms

    for skips in (False, True):
        for wrap in FRONT_ENDS:
            compare(loop, wrap, skips)
        compare(loop, SUMMING, skips, divisor=1)


def check_more_backward_on_one_rank_after_synchronize():
    def loop(job, model, share):
        optimizer = job.wrap(sgd(model.parameters()), None)
        for step in range(4):
            optimizer.zero_grad()
            job.mean(lambda r: loss_of(model, r, step)).backward()
            job.synchronize(optimizer)
            job.synchronize(optimizer)
            if 1 in job.ranks:
                extra = loss_of(model, 1, 50 + step, "AB"[step % 2])
                (extra * (share if len(job.ranks) > 1 else 1)).backward()
            optimizer.step()

    compare(loop, SMALL_BUCKETS, 1 / 2)
    compare(loop, SUMMING, 1, divisor=1)


def check_grad_scaler():
    def loop(job, model, fused, clips):
        optimizer = job.wrap(torch.optim.SGD(model.parameters(), lr=0.1, fused=fused))
        scaler, scales = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=2), []
        for step in range(6):
            model.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                blowup = [1, torch.inf if step == 2 else 1]
                loss = job.mean(lambda r: loss_of(model, r, step) * blowup[r])
            scaler.scale(loss).backward()
            if clips:
                job.synchronize(optimizer)
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [64, 128, 64, 64, 128, 128]

    for fused in (False, True):
        for clips in (False, True):
            compare(loop, SMALL_BUCKETS, fused, clips, model=Heads(torch.float32), tolerance=2e-3)


def check_that_a_step_that_raises_leaves_no_scale_behind():
    for op in (hvd.Average, hvd.Adasum):
        weight, scaler = nn.Parameter(torch.zeros(1)), torch.amp.GradScaler("cpu", init_scale=4)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1, fused=True), op=op)
        scaler.scale(weight.sum()).backward()
        with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            scaler.step(optimizer)
        scaler.update(4.0)
        optimizer.zero_grad()
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
        assert weight.item() == -1


def check_master_weights_after_a_skipped_step():
    """Their gradients are overwritten in place, with no backward pass or zero_grad to show it."""

    def loop(job, masters):
        optimizer, scaler = job.wrap(sgd(masters.parameters()), None), torch.amp.GradScaler("cpu")
        for step in range(4):
            model = copy.deepcopy(masters)
            loss = job.mean(lambda r: loss_of(model, r, step))
            scaler.scale(loss * (torch.inf if step == 1 else 1)).backward()
            for master, own in zip(masters.body.parameters(), model.body.parameters(), strict=True):
                master.grad = own.grad if master.grad is None else master.grad.copy_(own.grad)
            scaler.step(optimizer)
            scaler.update()

    compare(loop, SMALL_BUCKETS)
    compare(loop, SUMMING, divisor=1)


def check_schedulers_and_step_hooks():
    def loop(job, model, scheduler_first):
        optimizer, calls = adamw(model.parameters()), []
        optimizer.register_step_pre_hook(lambda *_: calls.append(1))
        if not scheduler_first:
            optimizer = job.wrap(optimizer)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        if scheduler_first:
            optimizer = job.wrap(optimizer)
        assert isinstance(optimizer, torch.optim.AdamW)
        for step in range(5):
            optimizer.load_state_dict(optimizer.state_dict())
            optimizer.zero_grad()
            job.mean(lambda r: loss_of(model, r, step)).backward()
            optimizer.step()
            scheduler.step()
        return len(calls)

    for scheduler_first in (False, True):
        compare(loop, hvd.DistributedOptimizer, scheduler_first)


def check_a_line_search():
    def loop(job, model):
        plain = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        optimizer = job.wrap(plain)

        def closure():
            optimizer.zero_grad()
            (loss := job.mean(lambda r: loss_of(model, r, 0))).backward()
            return loss.detach()

        return optimizer.step(closure), optimizer.step(closure=closure)

    compare(loop, SMALL_BUCKETS, tolerance=1e-8)


def check_two_optimizers_as_in_a_gan():
    def loop(job, model):
        maker, judge = (job.wrap(adamw(part.parameters())) for part in (model.body, model.heads))
        for step in range(5):
            judge.zero_grad()
            job.mean(lambda r: loss_of(model, r, step)).backward()
            job.mean(lambda r: loss_of(model, r, 20 + step)).backward()
            judge.step()
            maker.zero_grad()
            job.mean(lambda r: -loss_of(model, r, 40 + step)).backward()
            maker.step()

    for wrap in FRONT_ENDS:
        compare(loop, wrap)


def check_parameters_that_change_midway():
    def loop(job, model):
        model.body[0].requires_grad_(False)
        optimizer = job.wrap(torch.optim.SGD(model.body.parameters(), lr=0.1))
        for step in range(10):
            model.zero_grad()
            if step == 2:
                model.body[0].requires_grad_(True)
            elif step == 4:
                optimizer.add_param_group({"params": model.heads.parameters(), "lr": 0.2})
            elif step == 6:
                model.body[2].requires_grad_(False)
            elif step == 8:
                model.float()
            job.mean(lambda r: loss_of(model, r, step)).backward()
            optimizer.step()
        model.double()

    compare(loop, SMALL_BUCKETS, tolerance=1e-6)


def check_gradients_without_hooks_and_with_repeated_ones():
    def by_hand(job, model):
        used = list(model.body.parameters())
        optimizer = job.wrap(sgd(used))
        for step in range(4):
            grads = torch.autograd.grad(job.mean(lambda r: loss_of(model, r, step)), used)
            for parameter, grad in zip(used, grads, strict=True):
                parameter.grad = parameter.grad.data.copy_(grad) if step % 2 else grad
            optimizer.step()

    def checkpointed(job, model):
        def loss(rank):
            x = batch(rank, step, model.body[0].bias)[0].clone().requires_grad_()
            for _ in range(2 + rank):
                x = checkpoint(model.body, x, use_reentrant=True)[:, :5]
            return x.square().mean()

        optimizer = job.wrap(sgd(model.parameters()))
        for step in range(4):  # noqa: B007
            optimizer.zero_grad()
            job.mean(loss).backward()
            optimizer.step()

    compare(by_hand, SMALL_BUCKETS)
    compare(checkpointed, SMALL_BUCKETS)


def check_memory_formats_and_odd_parameters():
    def loop(job, model):
        convolution, others = model
        optimizers = [
            job.wrap(torch.optim.Adam(convolution.parameters(), fused=True)),
            job.wrap(sgd(others.parameters())),
        ]

        def loss(rank):
            x = torch.arange(96.0).double().view(2, 3, 4, 4).add(rank + step).sin()
            odd = sum((p * (rank + 1) - 1j).abs().square().sum() for p in others)
            return convolution(x).square().mean() + odd / 10

        for step in range(3):  # noqa: B007
            model.zero_grad()
            job.mean(loss).backward()
            for optimizer in optimizers:
                optimizer.step()

    torch.manual_seed(0)
    convolution = nn.Conv2d(3, 4, 2).double().to(memory_format=torch.channels_last)
    others = [torch.randn(3, dtype=torch.complex128), torch.ones(()).double(), torch.ones(0, 2)]
    for wrap in (SMALL_BUCKETS, partial(SMALL_BUCKETS, compression=hvd.Compressor)):
        model = copy.deepcopy(nn.ModuleList([convolution, nn.ParameterList(others)]))
        compare(loop, wrap, model=model)


def check_sparse_gradients():
    def loop(job, model, make, mixes):
        def loss(rank):
            if (rank, step) == (1, 2):
                return torch.zeros((), requires_grad=True)
            if mixes and (rank + step) % 3 == 0:
                return model.weight.square().mean()
            return model(torch.tensor([rank, step, step, 7])).sin().sum()

        optimizer = job.wrap(make(list(model.parameters()), lr=0.1))
        for step in range(5):  # noqa: B007
            optimizer.zero_grad()
            job.mean(loss).backward()
            optimizer.step()
        return model.weight.grad.is_sparse

    for wrap in (SMALL_BUCKETS, partial(hvd.DistributedOptimizer, sparse_as_dense=True)):
        for arguments in ((torch.optim.SparseAdam, False), (torch.optim.SGD, True)):
            torch.manual_seed(0)
            compare(loop, wrap, *arguments, model=nn.Embedding(9, 3, sparse=True).double())


def check_compression():
    class Halves(hvd.Compressor):
        compress = staticmethod(lambda tensor: ((tensor * 4).half(), tensor.dtype))
        decompress = staticmethod(lambda tensor, dtype: tensor.to(dtype) / 4)

    for wrap, dtype in [
        (partial(SMALL_BUCKETS, compression="fp16"), torch.float16),
        (partial(SMALL_BUCKETS, compression="bf16", predivide=2), torch.bfloat16),
        (partial(hvd.DistributedOptimizer, compression=hvd.Compression.fp16), torch.float16),
        (partial(hvd.DistributedOptimizer, compression=Halves), torch.float16),
    ]:
        model = compare(plain_loop, wrap, sgd, "AB", tolerance=torch.finfo(dtype).eps)
        grad = model.heads["B"].bias.grad
        assert grad.dtype == torch.float64 and torch.equal(grad, grad.to(dtype).double())


def check_state_from_a_checkpoint_that_only_rank_0_loaded():
    saved, trained = io.BytesIO(), Heads()
    earlier = adamw(trained.parameters())
    for step in range(3):
        loss_of(trained, 0, step).backward()
        earlier.step()
    earlier.param_groups[0]["lr"] = 0.003
    torch.save([trained.state_dict(), earlier.state_dict()], saved)
    for front in (kt, hvd):
        model = Heads()
        optimizer = front.DistributedOptimizer(adamw(model.parameters()))
        if kf.rank() == 0:
            states = torch.load(io.BytesIO(saved.getvalue()))
            model.load_state_dict(states[0])
            optimizer.load_state_dict(states[1])
        front.broadcast_parameters(model.state_dict(), 0)
        front.broadcast_optimizer_state(optimizer, 0)
        assert torch.equal(weights(model), weights(trained))
        state, expected = optimizer.state_dict(), earlier.state_dict()
        torch.testing.assert_close(state["state"], expected["state"], rtol=0, atol=0)
        assert state["param_groups"] == expected["param_groups"]


def check_state_of_another_dtype_than_its_parameter():
    model = Heads()
    optimizer = torch.optim.NAdam(model.parameters())
    if kf.rank() == 1:
        loss_of(model, 0, 0).backward()
        optimizer.step()
    kt.broadcast_optimizer_state(optimizer, root=1)
    assert kf.consensus(optimizer.state[model.body[0].bias]["mu_product"])


def check_that_a_discarded_optimizer_lets_go():
    model = compare(plain_loop, SMALL_BUCKETS)
    gc.collect()
    with mock.patch.object(kf.Group, "all_reduce_async") as started:
        loss_of(model, 0, 0).backward()
    assert not started.called


def check_ranks_that_disagree():
    def step(parameters, **options):
        kt.DistributedOptimizer(sgd(parameters), **options).step()

    parameters = [nn.Parameter(torch.zeros(shape)) for shape in [(2, 3), (3, 2)]]
    with pytest.raises(kf.MismatchError, match="names, order, shapes"):
        step(parameters[:: 1 if kf.rank() else -1])
    with pytest.raises(kf.MismatchError, match="its options"):
        step(parameters, op=["sum", "avg"][kf.rank()])
    with pytest.raises(kf.MismatchError, match="same optimizers over the same parameters"):
        step(parameters[kf.rank() :])


def check_training_across_shutdown_and_init():
    def loop(job, model):
        optimizer = job.wrap(sgd(model.parameters()))
        for step in range(6):
            if step == 3:
                kf.shutdown()
            optimizer.zero_grad()
            job.mean(lambda r: loss_of(model, r, step)).backward()
            optimizer.step()

    compare(loop, SMALL_BUCKETS)


@pytest.fixture
def alone():
    kf.init()
    yield
    kf.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("front", "wrap"),
    [
        (kt, partial(kt.DistributedOptimizer, compression="bf16", predivide=3)),
        (kt, SUMMING),
        (hvd, hvd.DistributedOptimizer),
        (hvd, partial(hvd.DistributedOptimizer, op=hvd.Adasum)),
    ],
)
def test_one_rank_trains_to_the_same_bits(alone, front, wrap):
    def wrap_and_broadcast(optimizer, named_parameters):
        optimizer = wrap(optimizer, named_parameters)
        front.broadcast_parameters(model.state_dict(), 0)
        front.broadcast_optimizer_state(optimizer, 0)
        return optimizer

    model = Heads(torch.float32)
    compare(plain_loop, wrap_and_broadcast, model=model, tolerance=0)


def test_a_copy_is_of_the_plain_optimizer():
    optimizer = kt.DistributedOptimizer(adamw(Heads().parameters()))
    twin = copy.deepcopy(optimizer)
    assert type(twin) is torch.optim.AdamW and twin.state_dict() == optimizer.state_dict()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"op": "mean"}, "op must be"),
        ({"compression": "int4"}, "compression must be"),
        ({"compression": "int8", "op": "max"}, 'not op="max"'),
        ({"predivide": 0}, "predivide must be"),
        ({"predivide": 2, "op": "max"}, "predivide needs"),
        ({"bucket_bytes": 0.5}, "bucket_bytes must be"),
        ({"backward_passes_per_step": 0}, "backward_passes_per_step must be"),
        ({"named_parameters": [torch.ones(2)]}, "pairs"),
    ],
)
def test_a_refused_option_leaves_the_optimizer_alone(options, text):
    optimizer = sgd(Heads().parameters())
    with pytest.raises(ValueError, match=text):
        kt.DistributedOptimizer(optimizer, **options)
    assert type(optimizer) is torch.optim.SGD


def test_only_a_plain_optimizer_can_be_wrapped():
    with pytest.raises(TypeError, match="must be a torch"):
        kt.DistributedOptimizer(Heads())
    with pytest.raises(ValueError, match="only once"):
        hvd.DistributedOptimizer(kt.DistributedOptimizer(sgd(Heads().parameters())))


@pytest.mark.slow
def test_the_digits_example():
    done = subprocess.run(
        [BIN / "kungfu-run", "-q", "-np", "2", sys.executable, ROOT / "examples/torch_digits.py"],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=110,
    )
    assert done.returncode == 0, done.stderr
    *_, last_epoch, verdict = done.stdout.splitlines()
    assert float(last_epoch.split()[-1].rstrip("%")) > 97
    assert "2 ranks ended with identical weights" in verdict
