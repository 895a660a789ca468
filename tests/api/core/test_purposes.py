"""Calls that are made for one algorithm, monitor or runner never pair with those for another."""

import numpy as np
import pytest

import kungfu as kf
from kungfu import algorithms, monitors, policies
from support.forking import fork_ranks


def test_objects_of_one_shape_do_not_pair():
    fork_ranks(mixing_rank, [0, 0])


def take_step(algorithm):
    weights = np.full(3, float(kf.rank()))
    algorithm.before_step(weights, weights.copy())
    algorithm.after_step(weights)
    return weights


def mixing_rank():
    rank, x = kf.rank(), np.ones(3)
    for make, use in [
        (algorithms.SynchronousSGD, take_step),
        (algorithms.SynchronousAveraging, take_step),
        (lambda: algorithms.LocalSGD(1), take_step),
        (monitors.GradientVariance, lambda monitor: monitor.update(x, x)),
        (monitors.Throughput, monitors.Throughput.has_dropped),
        (lambda: policies.PolicyRunner([], batch_size=1), policies.PolicyRunner.after_step),
    ]:
        both = make(), make()
        with pytest.raises(kf.MismatchError, match="make and use them in the same order"):
            use(both[rank])
        for each in both:
            use(each)
        with pytest.raises(kf.MismatchError, match=r"rank 0 called all_reduce for .* rank 1"):
            use(both[rank])

    both = algorithms.StochasticGradientPush(), algorithms.StochasticGradientPush()
    with pytest.raises(kf.MismatchError, match="same order"):
        take_step(both[rank])

    both = [algorithms.PairAveraging(prefetch=False) for _ in range(2)]
    both[rank].after_step(x)
    kf.barrier()
    with pytest.raises(kf.MismatchError, match="same order"):
        take_step(both[rank])
    kf.barrier()

    # One rank's last step must not pair with the other's final mean.
    take_step(local := algorithms.LocalSGD(1))
    with pytest.raises(kf.MismatchError, match=r"for a step of .* for the mean of"):
        local.synchronize(x) if rank else take_step(local)

    # Having made more, as the survivors of a resize have, is no mismatch.
    for _ in range(1 + 2 * rank):
        local = algorithms.LocalSGD(1)
    assert take_step(local).tolist() == [0.5] * 3
