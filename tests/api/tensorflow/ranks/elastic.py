"""The workers of elastic jobs. They start alone, grow to three, and lose rank 0."""

import os
import signal
import time

import keras
import numpy as np
from numpy.testing import assert_allclose

import kungfu as kf
from kungfu.tensorflow.elastic import ElasticCallback, State
from kungfu.tensorflow.optimizers import SynchronousSGDOptimizer
from support.jobs import report


def resize(state, size):
    kf.elastic.propose_size(size)
    while True:
        time.sleep(0.05)
        state.commit()


def fit_through_changes(x, y, batch, epochs):
    x, y = np.float32(x), np.float32(y)
    # The noise is too small to matter, but has a seed, which a rollback must put back.
    layers = [keras.Input((4,)), keras.layers.GaussianNoise(1e-12), keras.layers.Dense(2)]
    model = keras.Sequential(layers)
    model.set_weights([np.full(w.shape, kf.rank(), "float32") for w in model.weights])
    model.compile(SynchronousSGDOptimizer(keras.optimizers.SGD(0.1, momentum=0.5)), "mse")
    sampler = kf.elastic.Sampler(len(x), global_batch=batch)
    state = State(model, sampler=sampler)

    class Script(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            step, size = int(self.model.optimizer.iterations.numpy()), kf.size()
            if (step, size) in [(2, 1), (8, 2)]:
                resize(state, 3 if size == 1 else 1)
            if (step, size, kf.rank()) == (5, 3, 0):
                os.kill(os.getpid(), signal.SIGKILL)

    @kf.elastic.run
    def train(state):
        if kf.rank() == 0:
            report("entered", size=kf.size(), step=int(model.optimizer.iterations.numpy()))
        elastic = ElasticCallback(state, every=2)
        data = elastic.batches(sampler, lambda indices: (x[indices], y[indices]))
        options = {"shuffle": False, "verbose": 0, "callbacks": [Script(), elastic]}
        model.fit(data, initial_epoch=sampler.epoch, epochs=epochs, **options)

    train(state)
    if not kf.elastic.detached():
        report("ended", weights=np.vstack(model.get_weights()).tolist())


class Penalised(keras.layers.Layer):
    """Adds a loss that no sample weight reaches."""

    def call(self, x):
        self.add_loss(keras.ops.mean(x**2))
        return x


def fine_tune():
    """Two ranks join after the second compile, and rank 0 dies, both in mid-accumulation."""
    x, y = np.float32(np.random.default_rng(0).normal(size=(2, 9, 2)))

    def build(wrap):
        start = keras.initializers.Constant([[1, 2], [0.5, -1]])
        first, second = (keras.layers.Dense(2, kernel_initializer=start) for _ in range(2))
        model = keras.Sequential([keras.Input((2,)), first, Penalised(), second])
        first.trainable = False
        model.compile(wrap(keras.optimizers.SGD(0.05)), "mae")
        return model

    def unfreeze(model, wrap):
        model.trainable = True
        options = {"gradient_accumulation_steps": 2, "use_ema": True, "ema_momentum": 0.5}
        model.compile(wrap(keras.optimizers.SGD(0.05, momentum=0.5, **options)), "mse")

    def watchers():
        # Only the first epoch counts as an improvement.
        options = {"monitor": "loss", "min_delta": 1e6}
        return [
            keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2, **options),
            keras.callbacks.EarlyStopping(patience=4, **options),
        ]

    model, callbacks = build(SynchronousSGDOptimizer), watchers()
    sampler = kf.elastic.Sampler(len(x), global_batch=4, shuffle=False)
    state = State(model, sampler=sampler, is_unfrozen=False)

    class Script(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            passes, size = int(self.model.optimizer._iterations.numpy()), kf.size()
            if (passes, size) == (7, 1):
                resize(state, 3)
            if (passes, size, kf.rank()) == (13, 3, 0):
                os.kill(os.getpid(), signal.SIGKILL)

    @kf.elastic.run
    def train(state):
        elastic = ElasticCallback(state)

        def fit(epochs, *others):
            data = elastic.batches(sampler, lambda i: (x[i], y[i]))
            options = {"shuffle": False, "verbose": 0, "callbacks": [elastic, *others]}
            model.fit(data, initial_epoch=sampler.epoch, epochs=epochs, **options)

        if not state.is_unfrozen:
            fit(1)
            unfreeze(model, SynchronousSGDOptimizer)
            state.is_unfrozen = True
        fit(20, Script(), *callbacks)

    train(state)
    alone, options = build(lambda plain: plain), {"batch_size": 4, "shuffle": False, "verbose": 0}
    alone.fit(x, y, **options)
    unfreeze(alone, lambda plain: plain)
    alone.fit(x, y, initial_epoch=1, epochs=20, callbacks=watchers(), **options)
    assert (kf.size(), sampler.epoch) == (2, 6)
    for ours, theirs in zip(model.get_weights(), alone.get_weights(), strict=True):
        assert_allclose(ours, theirs, atol=1e-5)
    print("as in one process")
