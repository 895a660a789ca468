"""The PyTorch front ends of `kungfu.algorithms`."""

import copy
import io
from functools import partial

import numpy as np
import pytest

import kungfu as kf
from support import simulation
from support.checks import each_check, run_checks
from support.forking import fork_job
from support.simulation import RATE, STEPS

torch = pytest.importorskip("torch")

from kungfu.torch import optimizers  # noqa: E402
from support import training  # noqa: E402


def simulated(wrap, take_turns=False):
    """Trains the simulation's weights as two tensors, one of them not contiguous."""
    rank, n = kf.rank(), kf.size()
    first, last = torch.tensor(simulation.start(n)[rank]).split([4, 1])
    parts = [first.view(2, 2).t().contiguous().t().requires_grad_(), last.requires_grad_()]
    optimizer = wrap(torch.optim.SGD(parts, lr=RATE))
    optimizer.check_replicas = False  # The simulation's ranks start apart.

    def flat():
        return torch.cat([part.detach().reshape(-1) for part in parts]).numpy()

    for step in range(STEPS):
        gradient = torch.tensor(simulation.own_gradient(flat(), step, rank, n))
        parts[0].grad, parts[1].grad = gradient[:4].view(2, 2), gradient[4:]
        for turn in range(n):
            if turn == rank:
                optimizer.step()
            if take_turns:
                kf.barrier()
    return kf.all_gather(flat())


def check_the_equations():
    n, ranks = kf.size(), [0, 1, 2]
    peer = partial(simulation.scripted_peer, kf.rank(), n=n)
    diloco = simulation.Diloco(n, 6, {2: [0], 4: [1, 2], 6: [3, 4]}, 1).run(range(STEPS))
    for name, options, expected in [
        ("DiLoCo", {"period": 6, "fragments": 3, "overlap": 1}, diloco),
        ("SynchronousAveraging", {"alpha": 0.3}, simulation.adaptive(n, 0.3)),
        ("AdaptiveSGD", {"change_step": 4}, simulation.adaptive(n, 0.1, 4)),
        ("LocalSGD", {"period": 4}, simulation.local(n, 4)),
        ("PairAveraging", {"prefetch": False, "choose_peer": peer}, simulation.pairs(n)),
        ("StochasticGradientPush", {"overlap": 2}, simulation.push_sum(ranks, [[1], [2]], 2)[0]),
        ("DecentralizedSGD", {}, simulation.push_sum(ranks, [[1, -1]])[0]),
        ("MonitorGradientNoiseScale", {"device_batch_size": 4}, simulation.synchronous(n)),
        ("MonitorGradientVariance", {}, simulation.synchronous(n)),
    ]:
        wrap = partial(getattr(optimizers, f"{name}Optimizer"), **options)
        np.testing.assert_allclose(simulated(wrap, name == "PairAveraging"), expected, atol=1e-12)


def steps(model, optimizer, numbers):
    for number in numbers:
        optimizer.zero_grad()
        training.loss_of(model, kf.rank(), number).backward()
        optimizer.step()


def check_that_a_file_resumes_exactly():
    for wrap in (
        partial(optimizers.StochasticGradientPushOptimizer, overlap=2),
        partial(optimizers.LocalSGDOptimizer, period=4),
        partial(optimizers.DiLoCoOptimizer, period=6, fragments=2, overlap=2),
        partial(optimizers.MonitorGradientNoiseScaleOptimizer, device_batch_size=4),
    ):
        models, file = [training.Heads(), training.Heads()], io.BytesIO()
        first, second = (wrap(training.adamw(model.parameters())) for model in models)
        steps(models[0], first, range(3))
        torch.save([models[0].state_dict(), first.state_dict()], file)
        steps(models[0], first, range(3, 7))
        saved = torch.load(io.BytesIO(file.getvalue()))
        models[1].load_state_dict(saved[0])
        del saved[1]["kungfu_algorithm"]["trained"]  # The first release saved none.
        second.load_state_dict(saved[1])
        steps(models[1], second, range(3, 7))
        assert torch.equal(*map(training.weights, models))
    assert first.monitor.value == second.monitor.value > 0
    training.adamw(models[0].parameters()).load_state_dict(saved[1])
    assert type(copy.deepcopy(first)) is torch.optim.AdamW


def check_that_diloco_equals_adamw_within_nesterov_sgd():
    shared, model, *models = (training.Heads() for _ in range(2 + kf.size()))
    inner = [training.adamw(each.parameters()) for each in models]
    outer = torch.optim.SGD(shared.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    for step in range(9):
        for rank, optimizer in enumerate(inner):
            optimizer.zero_grad()
            training.loss_of(models[rank], rank, step).backward()
            optimizer.step()
        if step % 3 == 2:
            for z, *own in zip(*(x.parameters() for x in (shared, *models)), strict=True):
                z.grad = (z - torch.stack(own)).mean(0).detach()
            outer.step()
            for each in models:
                each.load_state_dict(shared.state_dict())
    steps(model, optimizers.DiLoCoOptimizer(training.adamw(model.parameters()), period=3), range(9))
    torch.testing.assert_close(*map(training.weights, (model, shared)), atol=1e-12, rtol=0)
    assert kf.consensus(training.weights(model))


def check_diloco_with_parameters_that_are_frozen_and_added():
    model = training.Heads()
    head, body = model.heads["A"].weight, model.body[0].weight
    optimizer = optimizers.DiLoCoOptimizer(training.sgd([head]), period=2)
    steps(model, optimizer, range(3))
    saved = optimizer.state_dict()
    # As a script does again after a rollback, to a state that lacks the parameter.
    optimizer.load_state_dict(saved)
    optimizer.add_param_group({"params": [body]})
    steps(model, optimizer, range(3, 7))
    head.requires_grad_(False)
    steps(model, optimizer, range(7, 8))
    before = head.clone(), body.clone()
    steps(model, optimizer, range(8, 12))
    assert (torch.equal(head, before[0]), torch.equal(body, before[1])) == (True, False)
    assert kf.consensus(training.weights(model))


def check_that_adaptive_sgd_ends_with_one_model_despite_momentum():
    model = training.Heads()
    optimizer = optimizers.AdaptiveSGDOptimizer(training.adamw(model.parameters()), change_step=2)
    steps(model, optimizer, range(2))
    assert not kf.consensus(training.weights(model))
    steps(model, optimizer, range(2, 5))
    assert kf.consensus(training.weights(model))


def check_heads_that_some_or_no_ranks_use():
    training.compare(
        training.plain_loop, optimizers.MonitorGradientVarianceOptimizer, training.adamw, "AB"
    )


def check_averaging_for_evaluation():
    model = training.Heads()
    model.register_buffer("statistic", torch.tensor(float(kf.rank())))
    optimizer = optimizers.StochasticGradientPushOptimizer(training.sgd(model.parameters()))
    steps(model, optimizer, range(3))
    own = training.weights(model)
    mean = kf.all_reduce(own, op="avg")
    with optimizer.averaged(model):
        torch.testing.assert_close(training.weights(model), mean)
        assert model.statistic == 1
    assert torch.equal(training.weights(model), own)
    assert model.statistic == kf.rank()
    optimizer.synchronize_weights(model)
    torch.testing.assert_close(training.weights(model), mean)


def check_an_overflow_on_one_rank():
    """It skips its own update, or everyone's if gradients are averaged, and stalls nobody."""
    for wrap, skipping in [
        (partial(optimizers.LocalSGDOptimizer, period=2), [1]),
        (optimizers.MonitorGradientVarianceOptimizer, [0, 1, 2]),
    ]:
        weight, scaler = torch.zeros(1, requires_grad=True), torch.amp.GradScaler("cpu")
        optimizer = wrap(torch.optim.SGD([weight], lr=1))
        for slope in (3, torch.inf if kf.rank() == 1 else 3):
            optimizer.zero_grad()
            scaler.scale((weight * slope).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert weight.item() == pytest.approx(len(skipping) - 6)


def check_a_scaled_step_after_one_that_failed():
    weight, scaler = torch.zeros(1, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = optimizers.LocalSGDOptimizer(torch.optim.SGD([weight], lr=1), period=1 + kf.rank())
    scaler.scale(weight.sum()).backward()
    with pytest.raises(kf.MismatchError):
        scaler.step(optimizer)
    optimizer.algorithm.period = 1
    scaler.step(optimizer)
    assert weight.item() == -1


def check_schedulers_closures_and_late_parameters():
    weight, late = (torch.full((2,), 3.0 * kf.rank(), requires_grad=True) for _ in range(2))
    optimizer = torch.optim.SGD([weight], lr=1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    optimizers.LocalSGDOptimizer(optimizer, period=1)

    def closure():
        optimizer.zero_grad()
        weight.sum().backward()
        return "loss"

    assert optimizer.step(closure) == "loss"
    scheduler.step()
    optimizer.add_param_group({"params": [late]})
    optimizer.step(closure)
    assert (weight.tolist(), late.tolist()) == ([1.5, 1.5], [3, 3])
    with pytest.raises(ValueError, match="distributed already"):
        optimizers.PairAveragingOptimizer(optimizer)
    with pytest.raises(TypeError, match="Pass options by keyword"):
        optimizers.LocalSGDOptimizer(torch.optim.SGD([weight]), 4)


def checking_rank(checks):
    run_checks(globals(), checks)
    kf.barrier()


@each_check(__file__)
def test_the_front_ends(checks):
    assert fork_job(checking_rank, [0, 0, 1], checks) == [""] * 3
