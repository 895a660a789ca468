"""`model.fit` on two ranks, against one process that trains on both ranks' batches."""

import os
from itertools import pairwise

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kungfu as kf
import kungfu.horovod.keras as hvd
from kungfu.tensorflow import callbacks
from kungfu.tensorflow.initializer import BroadcastGlobalVariablesCallback
from kungfu.tensorflow.optimizers import (
    LocalSGDOptimizer,
    MonitorGradientNoiseScaleOptimizer,
    SynchronousSGDOptimizer,
)

RANK, BACKEND = kf.rank(), keras.backend.backend()
STEPS, BATCH = 4, 3
_random = np.random.default_rng(0)
X = _random.normal(size=(STEPS, 2, BATCH, 4)).astype("float32")  # step, rank, sample, feature
Y = _random.normal(size=(STEPS, 2, BATCH, 2)).astype("float32")


def new_model(optimizer, seed=0, dtype=None, **options):
    first, second = (keras.initializers.GlorotUniform(seed + layer) for layer in (0, 9))
    model = keras.Sequential(
        [
            keras.Input((4,)),
            keras.layers.Dense(5, "tanh", kernel_initializer=first, dtype=dtype),
            keras.layers.Dense(2, kernel_initializer=second, dtype=dtype),
        ]
    )
    if dtype:
        model.dtype_policy = dtype
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, *callbacks, rank=RANK, x=X, epochs=1):
    """`rank=None` takes both ranks' samples."""
    x, y = (x, Y) if rank is None else (x[:, rank], Y[:, rank])
    x, y = x.reshape(-1, 4), y.reshape(-1, 2)
    options = {"shuffle": False, "verbose": 0, "epochs": epochs, "callbacks": list(callbacks)}
    return model.fit(x, y, batch_size=len(x) // STEPS, **options).history


def weights_of(model):
    return np.concatenate([w.ravel() for w in model.get_weights()])


def assert_alike(model, reference, atol=2e-6):
    assert kf.consensus(weights_of(model))
    assert_allclose(weights_of(model), weights_of(reference), atol=atol)


def check_int8_on_one_host_is_exact():
    reference = new_model(keras.optimizers.SGD(0.1))
    model = new_model(SynchronousSGDOptimizer(keras.optimizers.SGD(0.1), compression="int8"))
    fit(reference, rank=None)
    fit(model)
    assert_alike(model, reference)


def check_fit_save_and_resume():
    def adam():
        return keras.optimizers.Adam(0.01, global_clipnorm=0.5)

    reference, model = new_model(adam()), new_model(SynchronousSGDOptimizer(adam()), seed=RANK)
    expected = fit(reference, rank=None)
    history = fit(model, BroadcastGlobalVariablesCallback(), callbacks.MetricAverageCallback())
    assert_alike(model, reference)
    assert_allclose(history["loss"], expected["loss"], rtol=1e-5)
    assert len(model.optimizer.variables()) == len(reference.optimizer.variables)

    # Only rank 1 loads, so only its optimizer is built and has state.
    if RANK == 1:
        model.save(path := os.path.join(os.environ["KERAS_HOME"], "model.keras"))
        assert type(keras.models.load_model(path).optimizer) is type(adam())
        model = hvd.load_model(path)
    else:
        model = new_model(hvd.DistributedOptimizer(adam()), seed=5)
    fit(reference, rank=None)
    fit(model, hvd.callbacks.BroadcastGlobalVariablesCallback(1))
    assert_alike(model, reference)


def check_accumulation_and_several_steps_per_execution():
    optimizer = keras.optimizers.SGD(0.05)
    optimizer = hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2, op=hvd.Sum)
    model = new_model(optimizer, steps_per_execution=2)
    reference = new_model(keras.optimizers.SGD(0.2, gradient_accumulation_steps=2))
    fit(model)
    fit(reference, rank=None)
    assert_alike(model, reference)


def check_gradients_that_are_none_on_some_ranks():
    def after(optimizer, *steps):
        variables = [keras.Variable(0.0), keras.Variable(0.0)]
        for grads in steps:
            grad = None if grads[RANK] is None else keras.ops.convert_to_tensor(grads[RANK])
            optimizer.apply([grad, keras.ops.ones(())], variables)
        return float(variables[0].numpy())

    accumulating = SynchronousSGDOptimizer(keras.optimizers.SGD(1.0, gradient_accumulation_steps=2))
    assert after(accumulating, (8.0, 4.0), (None, 4.0)) == -4
    monitored = MonitorGradientNoiseScaleOptimizer(keras.optimizers.SGD(1.0, momentum=0.5), 1)
    assert after(monitored, (4.0, 4.0), (None, 0.0), (None, None)) == -6


def check_the_ddp_that_keras_adds_by_itself():
    if BACKEND != "torch":
        return
    import torch.distributed as dist

    store = f"file://{os.environ['KERAS_HOME']}/torch-store"
    reference = new_model(keras.optimizers.SGD(0.1))
    fit(reference, rank=None)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store, rank=RANK, world_size=2)
    fit(model := new_model(SynchronousSGDOptimizer(keras.optimizers.SGD(0.1))))
    assert_alike(model, reference)
    if getattr(model, "ddp_model", None) is not None:
        alone = (sets := [hvd.add_process_set([rank]) for rank in (0, 1)])[RANK]
        for wrap in (LocalSGDOptimizer, lambda x: hvd.DistributedOptimizer(x, process_set=alone)):
            with pytest.raises(ValueError, match="DistributedDataParallel"):
                fit(new_model(wrap(keras.optimizers.SGD())))
        assert all(map(hvd.remove_process_set, sets))
    dist.destroy_process_group()


def check_an_overflow_on_one_rank_is_skipped_by_both():
    x = X.copy()
    x[1, 0, 0, 0] = 1e9
    optimizer = SynchronousSGDOptimizer(keras.optimizers.SGD(0.1))
    model = new_model(optimizer, dtype="mixed_float16")
    reference = new_model(keras.optimizers.SGD(0.1), dtype="mixed_float16")
    for each in (model, reference):
        each.optimizer.initial_scale = 256
    fit(model, x=x)
    fit(reference, x=x, rank=None)
    assert int(model.optimizer.iterations.numpy()) == STEPS - 1
    assert model.optimizer.dynamic_scale.numpy() == 128
    assert_alike(model, reference, atol=1e-3)


def check_warm_up_and_a_model_that_is_built_late():
    rates = []

    class Recording(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            # Under JAX, the variables have values only once the model has been asked for.
            rates.append(float(self.model.optimizer.learning_rate.numpy()))

    optimizer = keras.optimizers.SGD(1.0, momentum=0.5)
    model = keras.Sequential([keras.layers.Dense(2)])
    model.compile(hvd.DistributedOptimizer(optimizer, compression=hvd.Compression.bf16), "mse")
    history = fit(
        model,
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.LearningRateWarmupCallback(0.08, warmup_epochs=1),
        callbacks.LearningRateScheduleCallback(0.08, 0.25, start_epoch=2),
        Recording(),
        epochs=3,
    )
    assert_allclose(rates, [0.05, 0.06, 0.07] + [0.08] * 5 + [0.02] * 4, rtol=1e-6)
    assert_allclose(history["lr"], [0.08, 0.08, 0.02], rtol=1e-6)
    assert kf.consensus(weights_of(model))

    velocity = optimizer.momentums[0].numpy()
    schedule = callbacks.LearningRateScheduleCallback(0.04, 1)
    schedule.set_model(model)
    schedule.on_epoch_begin(0)
    assert_allclose(optimizer.momentums[0].numpy(), 2 * velocity, rtol=1e-6)


def check_fit_raises_our_errors():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, use_bias=RANK == 0)])
    model.compile(SynchronousSGDOptimizer(keras.optimizers.SGD()), "mse")
    with pytest.raises(kf.MismatchError, match="grouped_all_reduce"):
        fit(model, callbacks.MetricAverageCallback())
    if BACKEND == "tensorflow":
        with pytest.raises(ValueError, match="jit_compile=False"):
            fit(new_model(SynchronousSGDOptimizer(keras.optimizers.SGD()), jit_compile=True))
    with pytest.raises(ValueError, match="only once"):
        hvd.DistributedOptimizer(model.optimizer)
    with pytest.raises(TypeError, match="Keras 3 optimizer"):
        SynchronousSGDOptimizer("adam")


def check_horovods_schedules():
    """Against its rule: the momentum factor is scaled by the change of rate, for one step."""
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, kernel_initializer="zeros")])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, 0.5, nesterov=True)), "mse")
    warm_up = hvd.callbacks.LearningRateWarmupCallback(0.08, warmup_epochs=0.5)
    stairs = hvd.callbacks.LearningRateScheduleCallback(0.08, 0.5, start_epoch=1, end_epoch=3)
    slope = hvd.callbacks.LearningRateScheduleCallback(0.02, 1 / 16, 3, staircase=False)
    fit(model, warm_up, stairs, slope, epochs=4)
    rates = [0.06, 0.08, 0.1, 0.12, *[0.08] * 4, *[0.04] * 4, 0.02, 0.01, 0.005, 0.0025]
    w, velocity = np.zeros((5, 2)), 0
    for step, (old, rate) in enumerate(pairwise([0.1, *rates])):
        x = np.column_stack([X[step % STEPS].reshape(-1, 4), np.ones(2 * BATCH)])
        change = -rate * x.T @ (x @ w - Y[step % STEPS].reshape(-1, 2)) / len(x)
        velocity = 0.5 * rate / old * velocity + change
        w += 0.5 * rate / old * velocity + change
    assert_allclose(np.vstack(model.get_weights()), w, atol=1e-5)


def check_horovods_values():
    assert hvd.allreduce(RANK + 1.0) == 1.5 and hvd.allreduce(-3 * RANK) == -1
    assert hvd.allreduce(keras.ops.ones(()), op=hvd.Sum, postscale_factor=2) == 4
    assert hvd.allreduce(1 + 2**-14, compression=hvd.Compression.fp16) == 1
    assert hvd.broadcast(RANK, 1) == 1
    assert_array_equal(hvd.allgather([RANK] * (RANK + 1)), [0, 1, 1])
    assert_array_equal(hvd.reducescatter([1.0, 2.0], op=hvd.Sum), [2 * RANK + 2])
    logs = {"loss": float(RANK), "note": "text"} | ({"val_loss": 3.0} if RANK else {})
    callbacks.MetricAverageCallback().on_epoch_end(0, logs)
    assert logs == {"loss": 0.5, "note": "text", "val_loss": 3.0}
