"""Scripts that would leave two ranks with different weights, or with other than one process's."""

from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from training import BACKEND, RANK, X, Y, assert_alike, fit, new_model, weights_of

import kungfu as kf
import kungfu.horovod.keras as hvd
from kungfu.horovod.keras import elastic as hvd_elastic
from kungfu.tensorflow import optimizers
from kungfu.tensorflow.callbacks import BroadcastGlobalVariablesCallback
from kungfu.tensorflow.elastic import ElasticCallback, State
from kungfu.tensorflow.optimizers import SynchronousSGDOptimizer
from support.states import roll_back

SGD = keras.optimizers.SGD


def tensor(value):
    return keras.ops.convert_to_tensor(value, "float32")


def eager_model(optimizer, seed=0):
    """Quicker, where the compiled step is not what is tested."""
    return new_model(optimizer, seed, run_eagerly=BACKEND == "tensorflow")


def check_drift_is_an_error_that_names_its_cause():
    # Within an epoch, the compiled step finds it.
    model = new_model(SynchronousSGDOptimizer(SGD(0.1 * (RANK + 1))))
    x, y = X.reshape(-1, 4), Y.reshape(-1, 2)
    with pytest.raises(kf.MismatchError, match=r"learning rate is 0\.1 on rank 0 and 0\.2"):
        model.fit(x, y, batch_size=1, verbose=0)
    with pytest.raises(kf.MismatchError, match=r"kernel differs.*BroadcastGlobalVariablesCallback"):
        fit(eager_model(SynchronousSGDOptimizer(SGD()), seed=RANK))
    with pytest.raises(kf.MismatchError, match="trained alone"):
        fit(eager_model(SGD()), BroadcastGlobalVariablesCallback())
    model = eager_model(SynchronousSGDOptimizer(SGD()))
    with pytest.raises(kf.MismatchError, match="all_gather_object" if RANK else "same number of"):
        model.fit(x[: 1 + RANK], y[: 1 + RANK], batch_size=1, verbose=0)


def check_callbacks_that_change_rank_0s_weights_for_an_export():
    class Flip(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            self.model.set_weights([-w for w in self.model.get_weights()])

        def on_epoch_end(self, epoch, logs=None):
            if epoch == 0:
                self.on_train_end()

        def on_epoch_begin(self, epoch, logs=None):
            self.on_epoch_end(epoch - 1)

    model = eager_model(SynchronousSGDOptimizer(SGD()))
    if RANK == 0:
        State(model).commit()
    model.fit(X[0, RANK], Y[0, RANK], epochs=2, verbose=0, callbacks=[] if RANK else [Flip()])
    assert kf.consensus(weights_of(model) * (1 if RANK else -1))


def check_late_drift_in_a_loop_of_ones_own():
    def train(wrap, nudge):
        w, optimizer = keras.Variable(1.0), wrap(SGD(1e-3))
        for step in range(100):
            optimizer.apply([tensor(RANK)], [w])
            if step == 70:
                w.assign_add(nudge * RANK)
        return w.numpy()

    for wrap in (SynchronousSGDOptimizer, lambda x: optimizers.AdaptiveSGDOptimizer(x, 20)):
        with pytest.raises(kf.MismatchError, match="drifted"):
            train(wrap, 0.01)
    w = train(SynchronousSGDOptimizer, 2e-7)
    assert w == pytest.approx(0.95, abs=1e-5) and (BACKEND == "jax" or kf.consensus(w))


def check_callbacks_that_monitor_a_metric_decide_alike():
    def watchers(rank):
        def write(epoch, logs):
            own = [[5, 4, 3, 2, 1], [5, 2, 7, 9, 9]]
            logs["score"] = np.mean(own, axis=0)[epoch] if rank is None else own[rank][epoch]

        options = {"monitor": "score", "mode": "min"}
        return (
            keras.callbacks.LambdaCallback(on_epoch_end=write),
            keras.callbacks.ReduceLROnPlateau(patience=1, **options),
            keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True, **options),
        )

    model, reference = new_model(SynchronousSGDOptimizer(SGD(0.1))), new_model(SGD(0.1))
    expected = fit(reference, *watchers(None), rank=None, epochs=5)
    history = fit(model, *watchers(RANK), epochs=5)
    assert history["learning_rate"] == expected["learning_rate"] and len(history["loss"]) == 4
    assert_alike(model, reference)


def check_different_optimizers_are_not_paired():
    for wrap in (SynchronousSGDOptimizer, optimizers.LocalSGDOptimizer):
        both, w = [wrap(SGD(1.0)), wrap(SGD(1.0))], keras.Variable(0.0)
        with pytest.raises(kf.MismatchError, match=r"number .* and another number"):
            both[RANK].apply([tensor(1)], [w])
        assert w.numpy() == 0


def check_gradients_that_a_rank_has_clipped():
    optimizer, w = SynchronousSGDOptimizer(SGD(1.0)), keras.Variable(0.0)
    with pytest.raises(ValueError, match="clipvalue"):
        optimizer.apply([keras.ops.clip(tensor(8 * RANK), -1, 1)], [w])
    if BACKEND == "torch":
        import torch

        (w.value * RANK).backward()
        torch.nn.utils.clip_grad_norm_(w.value, 0.5)
        with pytest.raises(ValueError, match="clipvalue"):
            optimizer.apply([w.value.grad], [w])


def check_a_variable_that_is_frozen_between_averages():
    frozen, other = keras.Variable(0.0), keras.Variable(0.0)
    optimizer = optimizers.LocalSGDOptimizer(SGD(1.0), period=4)
    for variables in [[frozen, other]] * 2 + [[other]] * 2:
        optimizer.apply([tensor(-1 - RANK)] * len(variables), variables)
    assert (frozen.numpy(), other.numpy()) == (3, 6)


class Offset(keras.layers.Layer):
    """Has state that only its own hooks know of."""

    offset = 0.0

    def call(self, x):
        return x + self.offset

    def save_own_variables(self, store):
        store["offset"] = self.offset

    def load_own_variables(self, store):
        self.offset = store["offset"]


def check_a_broadcast_and_a_state_hold_all_of_a_model():
    def build(rank):
        norm, offset = keras.layers.Normalization(), Offset()
        norm.adapt(X[0, rank])
        offset.offset = 1.0 + rank
        model = keras.Sequential([keras.Input((4,)), norm, offset, keras.layers.Dense(2)])
        model.compile(SynchronousSGDOptimizer(SGD(0.0)), "mse")
        model.second_optimizer = keras.optimizers.Adam()
        if rank == 0:
            model.second_optimizer.apply([tensor([1, 2])], [model.layers[-1].bias])
        return model

    def contents(model):
        slots = [np.ravel(v.numpy()) for v in model.second_optimizer.variables]
        return np.concatenate([keras.ops.convert_to_numpy(model(X[1, 0])).ravel(), *slots])

    models = [build(RANK), build(RANK)]
    expected = [kf.broadcast_object(contents(model)) for model in models]
    fit(models[0], BroadcastGlobalVariablesCallback())
    kf.elastic.run(lambda state: None)(State(models[1]))
    assert_array_equal([contents(model) for model in models], expected)


def check_a_rollback_undoes_a_second_compile():
    def loss(y, prediction):
        return (y - prediction) ** 2

    model, reference = new_model(first := SynchronousSGDOptimizer(SGD(0.1, 0.5))), new_model(None)
    for each, optimizer in (model, first), (reference, SGD(0.1, 0.5)):
        each.layers[0].trainable = False
        each.compile(optimizer, loss)
    state = State(model)
    kf.elastic.run(lambda state: state.commit())(state)
    first.momentum, model.trainable = 0.9, True
    model.compile(SynchronousSGDOptimizer(keras.optimizers.Adam()), "mae")
    roll_back(state)
    assert model.optimizer is first
    fit(model)
    fit(reference, rank=None)
    assert_alike(model, reference)


def check_a_new_loss_that_another_rank_cannot_rebuild():
    model = new_model(SynchronousSGDOptimizer(SGD()))
    state = State(model)
    if RANK == 0:
        model.compile(model.optimizer, lambda y, prediction: y - prediction)
        kf.elastic.run(lambda state: None)(state)
    else:
        with pytest.raises(ValueError, match=r"'model'.*cannot rebuild its new loss"):
            kf.elastic.run(lambda state: None)(state)


def check_a_commit_between_passes_holds_those_of_every_rank():
    w = keras.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(SGD(1.0), backward_passes_per_step=2, op=hvd.Sum)
    optimizer.build([w])
    state = hvd_elastic.ObjectState(w=w, optimizer=optimizer)
    state.sync()
    for hand_over in (state.commit, state.save):
        optimizer.apply([tensor(1 + RANK)], [w])
        hand_over()
        state.restore()
        state.sync()
        optimizer.apply([tensor(10)], [w])
    assert w.numpy() == -2 * (1 + 2 + 10 + 10)


def check_a_checkpoint_of_the_first_release():
    """It was written after one step, on x = 2 and y = 1."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(SynchronousSGDOptimizer(SGD(0.1, 0.5)), "mse")
    state = State(model, epoch=0)
    state.load_checkpoint(Path(__file__).with_name("checkpoint-version-1.kungfu"))
    values = [v.numpy().item() for v in (*model.weights, *model.optimizer.variables)]
    assert (state.epoch, values) == (1, [1, 0.5, 1, 0.25, 1, 0.5])


def check_data_that_grows_within_fit():
    rows, model = [0, 1], eager_model(SynchronousSGDOptimizer(SGD()))
    sampler = kf.elastic.Sampler(rows, global_batch=2)
    elastic = ElasticCallback(State(model, sampler=sampler))
    grow = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: rows.append(2))
    data = elastic.batches(sampler, lambda i: (X[0, 0, i], Y[0, 0, i]))
    with pytest.raises(ValueError, match="data has grown"):
        model.fit(data, epochs=2, shuffle=False, verbose=0, callbacks=[grow, elastic])


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return keras.ops.mean((y - y_pred) ** 2)


class OwnStep(OwnLoss):
    def train_step(self, *args):
        return super().train_step(*args)


def check_uneven_and_empty_shares():
    """The steps have 3 samples and 1."""
    x, y = X[0].reshape(-1, 4)[:4], Y[0].reshape(-1, 2)[:4]
    plain = keras.layers.BatchNormalization
    cases = [(OwnLoss, None, None), (OwnStep, None, None)]
    cases += [(keras.Sequential, keras.losses.MeanSquaredError("sum"), None)]
    if BACKEND == "tensorflow":
        from kungfu.horovod.tensorflow import SyncBatchNormalization

        cases += [(OwnLoss, None, SyncBatchNormalization)]

    def build(kind, loss, norm, optimizer):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(2, kernel_regularizer="l2"), *([norm()] if norm else [])]
        model = kind([keras.Input((4,)), *layers])
        model.compile(optimizer, loss, steps_per_execution=1 + (kind is OwnStep))
        return model

    for kind, loss, norm in cases:
        model = build(kind, loss, norm, SynchronousSGDOptimizer(SGD(0.1)))
        sampler = kf.elastic.Sampler(4, global_batch=3, shuffle=False)
        elastic = ElasticCallback(State(model, sampler=sampler))
        data = elastic.batches(sampler, lambda i: (x[i], y[i]))
        model.fit(data, shuffle=False, verbose=0, callbacks=[elastic])
        reference = build(kind, loss, norm and plain, SGD(0.1))
        reference.steps_per_execution = 1
        reference.fit(x, y, batch_size=3, shuffle=False, verbose=0)
        assert_allclose(weights_of(model), weights_of(reference), atol=1e-5)


def check_horovods_callbacks_commit_the_new_epoch_in_any_order():
    model = eager_model(hvd.DistributedOptimizer(SGD()), seed=RANK)
    model.fit(X[0, RANK], Y[0, RANK], verbose=0)  # One step builds the optimizer.
    state = hvd_elastic.KerasState(model, epoch=2)
    state.sync()
    fit(model, hvd_elastic.CommitStateCallback(state), hvd_elastic.UpdateEpochStateCallback(state))
    state.restore()
    assert state.epoch == 3


def end_before_drift_is_raised():
    """It comes last, and rank 1 fails at exit."""
    w, optimizer = keras.Variable(0.0), SynchronousSGDOptimizer(SGD(3.0 + RANK))
    for _ in range(2):
        optimizer.apply([tensor(1)], [w])
