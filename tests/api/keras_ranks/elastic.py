"""The workers of elastic jobs. They start alone, grow to three, lose rank 0, and shrink to one."""

import os
import signal
import time

import keras
import numpy as np

import kungfu as kf
from kungfu.tensorflow.elastic import ElasticCallback, State
from kungfu.tensorflow.optimizers import SynchronousSGDOptimizer
from support.jobs import report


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
                kf.elastic.propose_size(3 if size == 1 else 1)
                while True:
                    time.sleep(0.05)
                    state.commit()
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
