"""Training with `compression="int8"` on two hosts, where rounding alone would lose a gradient."""

import copy
import warnings
from functools import partial

import numpy as np
import pytest
import torch

import kungfu as kf
import kungfu.torch as kt
from kungfu._core import ErrorFeedback
from kungfu.algorithms import SynchronousSGD
from support.checks import each_check, run_checks
from support.forking import fork_job

COUNT, STEPS = 60_000, 30
BUCKETS = partial(kt.DistributedOptimizer, compression="int8")
ADAPTIVE = partial(kt.optimizers.AdaptiveSGDOptimizer, change_step=0, compression="int8")


@pytest.mark.slow
@each_check(__file__)
def test_three_ranks_on_two_hosts(checks):
    fork_job(run_every_check, [0, 1, 1], checks)


def run_every_check(checks):
    warnings.simplefilter("error")
    run_checks(globals(), checks)


def gradient(rank):
    """All but one value of each block round to zero, at both roundings."""
    values = torch.full((COUNT,), 0.001 * (1 + rank) / 2)
    values[::256] = 1
    return values


def new_optimizer(wrap):
    weights = torch.nn.Parameter(torch.zeros(COUNT))
    return weights, wrap(torch.optim.SGD([weights], lr=1))


def assert_applied(weights, steps):
    """The error is that of a step or two, whatever their number."""
    assert kf.consensus(weights.detach())
    error = (weights.detach() + steps * gradient(1)).abs().max()
    assert 1e-4 < error < 0.009, error


def check_errors_are_fed_back():
    for wrap in (BUCKETS, ADAPTIVE):
        weights, optimizer = new_optimizer(wrap)
        for _ in range(STEPS):
            optimizer.zero_grad()
            (weights @ gradient(kf.rank())).backward()
            optimizer.step()
        assert_applied(weights, STEPS)


def check_a_bucket_that_is_always_sent_again():
    weights, optimizer = new_optimizer(BUCKETS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (weights @ gradient(kf.rank()) * 1024).backward()
        with optimizer.own_gradients():
            weights.grad /= 1024
        optimizer.step()
    assert_applied(weights, STEPS)


def check_a_step_that_overflows_leaves_no_error():
    for wrap in (BUCKETS, ADAPTIVE):
        weights, optimizer = new_optimizer(wrap)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
        for step in range(STEPS + 1):
            own = gradient(kf.rank())
            if step == 2 and kf.rank() == 1:
                own *= 1e30
                own[5] = torch.inf
            optimizer.zero_grad()
            scaler.scale(weights @ own).backward()
            scaler.step(optimizer)
            scaler.update()
        assert kf.rank() != 1 or scaler.get_scale() == 1
        assert_applied(weights, STEPS)


def check_small_gradients_keep_their_own_scale_and_ranks_may_join():
    large, small = torch.nn.Parameter(torch.zeros(COUNT + 64)), torch.nn.Parameter(torch.zeros(9))
    for order in ([large, small], [small, large]):
        optimizer = BUCKETS(torch.optim.SGD(order, lr=1), op="sum")
        optimizer.zero_grad()
        (large.sum() + small.sum() * 1e-6).backward()
        optimizer.step()
        torch.testing.assert_close(small.grad, torch.full((9,), 3e-6), atol=0, rtol=0.01)
    for _ in range(kf.rank()):
        optimizer.zero_grad()
        large.sum().backward()
        optimizer.step()
    kt.join()
    torch.testing.assert_close(large.detach(), torch.full_like(large, -9))


def check_the_flat_algorithm_and_its_state():
    algorithm = SynchronousSGD(compression="int8")
    algorithm.before_step(None, first := gradient(kf.rank()).numpy())
    assert not first[1:256].any()
    algorithm.load_state_dict(copy.deepcopy(algorithm.state_dict()))
    algorithm.before_step(None, again := gradient(kf.rank()).numpy())
    assert np.array_equal(first, again)
    with pytest.raises(kf.MismatchError, match="compression="):
        SynchronousSGD(compression="int8" if kf.rank() else None).before_step(None, first)


def check_every_form_and_a_new_group():
    x, feedback = gradient(kf.rank()).numpy(), ErrorFeedback()
    exact, rounded = kf.all_reduce(x), kf.all_reduce(x, compression="int8")
    assert exact[1] > 0 == rounded[1] and np.array_equal(kf.all_reduce(x), exact)
    assert np.array_equal(kf.all_reduce_async(x, compression=feedback, name="x").wait(), rounded)
    group = kf.new_group(range(3))
    assert np.array_equal(group.all_reduce(x, compression=feedback), rounded)
    assert np.array_equal(group.grouped_all_reduce([x], compression="int8")[0], rounded)
    group.close()


def check_each_tile_keeps_its_own_error():
    x, feedback = torch.zeros((1 << 24) + COUNT, dtype=torch.bfloat16), ErrorFeedback()
    x[-COUNT:] = gradient(1)
    first = kf.all_reduce(x, compression=feedback)
    assert not first[:-COUNT].any()
    rest = kf.all_reduce(x.zero_(), out=x, compression=feedback)
    assert not rest[:-COUNT].any()
    total = first[-COUNT:].float() + rest[-COUNT:]
    torch.testing.assert_close(total, 3 * gradient(1), atol=0, rtol=0.02)
