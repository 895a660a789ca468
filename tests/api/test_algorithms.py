"""Each algorithm against a simulation of its equations, in which row r of a matrix is rank r."""

import numpy as np

import kungfu as kf
from kungfu import algorithms
from support import jobs

RATE, STEPS, WIDTH = 0.1, 9, 5


def start(n):
    return np.random.default_rng(0).normal(size=(n, WIDTH))


def gradients(models, step):
    """Depends on the rank, the step and the point at which it is taken."""
    return np.sin(models) + np.random.default_rng(step).normal(size=models.shape)


def train(algorithm, weights=None, steps=range(STEPS)):
    rank, n = kf.rank(), kf.size()
    weights = start(n)[rank] if weights is None else weights
    for step in steps:
        gradient = gradients(np.tile(weights, (n, 1)), step)[rank]
        algorithm.before_step(weights, gradient)
        weights -= RATE * gradient
        algorithm.after_step(weights)
    return weights


def simulate_adaptive(n, alpha, change_step):
    w = start(n)
    for step in range(STEPS):
        g = gradients(w, step)
        if step < change_step:
            w = (1 - alpha) * w + alpha * w.mean(0) - RATE * g
        else:
            w = np.tile(w[0] - RATE * g.mean(0), (n, 1))
    return w


def simulate_local(n, period):
    w = start(n)
    for step in range(STEPS):
        w = w - RATE * gradients(w, step)
        if step % period == period - 1:
            w = np.tile(w.mean(0), (n, 1))
    return w


def check(make, expected):
    algorithm = make()
    weights = train(algorithm)
    np.testing.assert_allclose(weights, expected[kf.rank()], atol=1e-12)

    first, second = make(), make()
    resumed = train(first, steps=range(5))
    second.load_state_dict(first.state_dict())
    assert train(second, resumed, range(5, STEPS)).tolist() == weights.tolist()
    np.testing.assert_allclose(algorithm.average(weights), expected.mean(0), atol=1e-12)


def all_reducing_rank():
    n = kf.size()
    check(lambda: algorithms.SynchronousAveraging(0.3), simulate_adaptive(n, 0.3, STEPS))
    check(lambda: algorithms.AdaptiveSGD(6, 0.2), simulate_adaptive(n, 0.2, 6))
    check(lambda: algorithms.LocalSGD(4), simulate_local(n, 4))


def test_the_algorithms_match_their_equations_and_resume_exactly():
    jobs.launch(all_reducing_rank, [2, 1])
