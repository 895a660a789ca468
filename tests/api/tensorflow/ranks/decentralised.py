"""Each optimizer in `model.fit` on two ranks, against its equations in NumPy."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from training import BATCH, RANK, STEPS, X, Y, fit

import kungfu as kf
from kungfu import algorithms, policies
from kungfu.tensorflow import callbacks, optimizers

RATE, MOMENTUM = 0.1, 0.5
START = np.random.default_rng(1).normal(size=(2, 5, 2))  # rank, then the kernel's rows and the bias


def trained(wrap, *callbacks, start=START, scaled=False):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    model.set_weights([start[RANK, :4], start[RANK, 4]])
    optimizer = keras.optimizers.SGD(RATE, MOMENTUM)
    if scaled:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=4.0 ** (RANK + 1))
    model.compile(wrap(optimizer), "mse")
    fit(model, *callbacks)
    return model


class Ranks:
    """Both ranks of a linear model under SGD with momentum."""

    def __init__(self, start=START):
        self.w, self.velocity = start.copy(), np.zeros_like(start)

    def gradients(self, step):
        x = np.concatenate([X[step], np.ones_like(X[step, ..., :1])], axis=-1)
        return 2 * x.transpose(0, 2, 1) @ (x @ self.w - Y[step]) / Y[step, 0].size

    def apply(self, gradients):
        self.velocity = MOMENTUM * self.velocity - RATE * gradients
        self.w = self.w + self.velocity

    def pull(self, alpha):
        self.w = (1 - alpha) * self.w + alpha * self.w.mean(0)

    def assert_matches(self, model):
        assert_allclose(np.vstack(model.get_weights()), self.w[RANK], atol=1e-5)


def check_model_averaging():
    ranks = Ranks()
    for step in range(STEPS):
        gradients = ranks.gradients(step)
        ranks.pull(0.3)
        ranks.apply(gradients)
    model = trained(lambda sgd: optimizers.SynchronousAveragingOptimizer(sgd, alpha=0.3))
    ranks.assert_matches(model)
    ranks.pull(1)
    model.optimizer.synchronize_weights(model)
    ranks.assert_matches(model)


def check_adaptive_sgd_with_loss_scales_that_differ():
    ranks = Ranks()
    for step in range(STEPS):
        gradients = ranks.gradients(step)
        if step < 2:
            ranks.pull(0.1)
        else:
            ranks.w[1], ranks.velocity[1] = ranks.w[0], ranks.velocity[0]
            gradients[:] = gradients.mean(0)
        ranks.apply(gradients)
    ranks.assert_matches(trained(lambda sgd: optimizers.AdaptiveSGDOptimizer(sgd, 2), scaled=True))


def check_that_a_call_does_not_overtake_a_jitted_step():
    if keras.backend.backend() != "jax":
        return
    import jax

    variable = keras.Variable(np.zeros(1, "float32"))
    optimizer = optimizers.SynchronousAveragingOptimizer(keras.optimizers.SGD(1.0), alpha=1)
    optimizer.build([variable])

    @jax.jit
    def step(weights, state, load):
        return optimizer.stateless_apply(state, [(load @ load).max()[None] + 1], weights)

    weights, state = [variable.value], [each.value for each in optimizer.variables]
    load = jax.numpy.zeros((700 if RANK else 2,) * 2)
    for _ in range(3):
        weights, state = step(weights, state, load @ load)
        assert kf.all_reduce(np.full(1, 100, "float32"), op="avg") == 100
    assert weights[0] == -3


def check_local_sgd():
    ranks = Ranks()
    for step in range(STEPS):
        ranks.apply(ranks.gradients(step))
        if step == 2:
            ranks.pull(1)
    ranks.assert_matches(trained(lambda sgd: optimizers.LocalSGDOptimizer(sgd, period=3)))


def check_diloco_with_overlap():
    ranks, shared = Ranks(), START.mean(0)
    for step in range(STEPS):
        gradients = ranks.gradients(step)
        ranks.pull(step == 0)
        ranks.apply(gradients)
        if step == 1:
            sent = ranks.w
        if step == 2:
            ranks.w = ranks.w - sent + shared - 0.7 * 1.9 * (shared - sent.mean(0))
    model = trained(lambda sgd: optimizers.DiLoCoOptimizer(sgd, period=2, overlap=1))
    ranks.assert_matches(model)
    ranks.pull(1)
    model.optimizer.synchronize_weights(model)  # The second exchange is still open.
    ranks.assert_matches(model)


def check_that_diloco_stops_moving_what_is_frozen():
    if keras.backend.backend() == "jax":  # There, Keras needs a new optimizer after freezing.
        return
    model = trained(lambda sgd: optimizers.DiLoCoOptimizer(sgd, period=2))
    kernel, bias = model.weights
    bias.trainable = False
    model.compile(model.optimizer, "mse")
    fit(model)
    before = [x.numpy().copy() for x in (kernel, bias)]
    fit(model)
    assert (kernel.numpy() != before[0]).all() and (bias.numpy() == before[1]).all()


def check_gossip_with_overlap():
    ranks, mass, in_transit = Ranks(), 1.0, (0, 0)
    for step in range(STEPS):
        before = ranks.w
        ranks.apply(ranks.gradients(step))
        numerator = (mass * before + ranks.w - before + in_transit[0]) / 2
        mass = (mass + in_transit[1]) / 2
        ranks.w, in_transit = numerator / mass, (numerator[::-1], mass)
    model = trained(lambda sgd: optimizers.StochasticGradientPushOptimizer(sgd, overlap=1))
    ranks.assert_matches(model)


def check_pair_averaging_with_scripted_exchanges():
    """The ranks take turns to pull, so the model that is pulled must be kept until then."""
    ranks = Ranks()
    for step in range(STEPS):
        gradients = ranks.gradients(step)
        if step:
            ranks.w[step % 2] = ranks.w.mean(0)
        ranks.apply(gradients)

    class InStep(algorithms.PairAveraging):
        def after_step(self, weights):
            kf.barrier()
            super().after_step(weights)
            kf.barrier()

    def choose(step):
        return 1 - RANK if step and step % 2 == RANK else None

    algorithm = InStep(prefetch=False, choose_peer=choose)
    ranks.assert_matches(trained(lambda sgd: optimizers.AlgorithmOptimizer(sgd, algorithm)))
    wrapped = optimizers.PairAveragingOptimizer(keras.optimizers.SGD())
    assert type(wrapped.algorithm) is algorithms.PairAveraging


def check_monitors_and_policies():
    start = START[[0, 0]]
    ranks, expected, terms = Ranks(start), [], None
    for step in range(STEPS):
        g = ranks.gradients(step)
        small, big = (g**2).sum() / 2, (g.mean(0) ** 2).sum()
        new = np.array([2 * big - small, 2 * BATCH * (small - big)])
        terms = new if terms is None else (terms + new) / 2
        variance = np.linalg.norm(g.var(0)[:4]) + np.linalg.norm(g.var(0)[4])
        expected.append([terms[1] / terms[0] if terms[0] > 0 else np.inf, variance])
        ranks.apply(g.mean(0))
    seen = []

    class Watching(policies.Policy):
        def after_step(self, run):
            seen.append([monitor.value for monitor in optimizer.algorithm.monitors])
            assert run.batch_size == BATCH or run.step > STEPS
            if RANK == 1:
                run.propose(batch_size=2 * BATCH, stop=run.step == STEPS + 1)

    optimizer = keras.optimizers.SGD(RATE, MOMENTUM)
    optimizers.MonitorGradientNoiseScaleOptimizer(optimizer, BATCH, alpha=0.5)
    other = optimizers.MonitorGradientVarianceOptimizer(keras.optimizers.SGD())
    optimizer.algorithm.monitors.append(other.monitor)
    runner = policies.PolicyRunner([Watching()], batch_size=BATCH)
    model = trained(lambda _: optimizer, callbacks.PolicyCallback(runner), start=start)
    ranks.assert_matches(model)
    assert_allclose(seen, expected, rtol=1e-3)
    assert (runner.batch_size, runner.samples, runner.epoch) == (2 * BATCH, 2 * BATCH * STEPS, 1)
    fit(model, callbacks.PolicyCallback(runner), epochs=3)
    assert runner.step == model.optimizer.iterations.numpy() == STEPS + 1
    with pytest.raises(TypeError, match="PolicyRunner"):
        callbacks.PolicyCallback([Watching()])
