"""`kungfu.horovod.tensorflow`, on two ranks."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from ops import RANK, both_ways, of

import kungfu as kf
import kungfu.horovod.tensorflow as hvd
from kungfu.horovod.tensorflow.keras.callbacks import MetricAverageCallback
from kungfu.horovod.tensorflow.keras.elastic import KerasState
from kungfu.tensorflow.callbacks import BroadcastGlobalVariablesCallback as Broadcast
from kungfu.tensorflow.optimizers import SynchronousSGDOptimizer


def check_horovods_collectives():
    hvd.init()
    second = hvd.add_process_set([1])
    assert MetricAverageCallback(device="") and hvd.allgather_object(RANK) == [0, 1]
    assert hvd.broadcast_object({"rank": RANK}, 1) == {"rank": 1}

    def calls(x):
        slices = tf.IndexedSlices(x[: RANK + 1], tf.range(RANK + 1), tf.constant([3, 3]))
        return [
            hvd.allreduce(x),
            hvd.allreduce(x, op=hvd.Sum, prescale_factor=2, postscale_factor=0.25, name="named"),
            hvd.allreduce(x + 2**-14, compression=hvd.Compression.fp16),
            hvd.allreduce(tf.constant([126 + RANK, -3 * RANK], tf.int8)),
            tf.convert_to_tensor(hvd.allreduce(slices)),
            *hvd.grouped_allreduce([RANK + 2, x]),
            hvd.allgather(x[RANK:]),
            hvd.broadcast(x, 1),
            hvd.reducescatter(x, op=hvd.Sum),
            *hvd.grouped_reducescatter([x], postscale_factor=2),
            hvd.alltoall(x),
            *hvd.alltoall(x, [2, 0]),
            hvd.allreduce(x, process_set=second) if RANK else of(1),
            [hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op()],
            [hvd.size_op(1), hvd.process_set_included_op(1)],
        ]

    a, b = of(0), of(1)
    mean = (a + b) / 2
    expected = [mean, mean, mean, [126, -1], [mean[0], b[1] / 2, [0] * 3], 2, mean]
    expected += [[*a, b[1]], b, *[[(a + b)[RANK]]] * 2, [a[RANK], b[RANK]]]
    expected += [a[:0], [0, 0]] if RANK else [[*a, *b], [2, 2]]
    expected += [b, [RANK, 2, RANK, 2], [1, RANK]]
    for results in both_ways(calls, tf.constant(of(RANK))):
        for result, value in zip(results, expected, strict=True):
            assert_array_equal(result, value)
    hvd.remove_process_set(second)
    with pytest.raises(NotImplementedError, match="only for PyTorch"):
        hvd.allreduce(1.0, op=hvd.Adasum)
    with pytest.raises(ValueError, match="cannot share 3 rows equally among 2 ranks"):
        hvd.alltoall([1, 2, 3])
    with pytest.raises(NotImplementedError, match="IndexedSlices"):
        hvd.allreduce(tf.IndexedSlices(tf.ones(1), tf.constant([0])), op=hvd.Max)
    with pytest.raises(ValueError, match="fused"):
        hvd.SyncBatchNormalization(fused=True)
    assert hvd.elastic.TensorFlowKerasState is KerasState


def check_gradients_keep_horovods_scaling():
    cases = [
        (hvd.allreduce, [1.5, 1.5]),
        (lambda x: hvd.allgather(x[RANK:]), [0, 1.5] if RANK else [1.5, 1.5]),
        (lambda x: hvd.broadcast(x, 1), [1.5 * RANK] * 2),
        (lambda x: hvd.reducescatter(x, op=hvd.Sum), [2, 4]),
        (hvd.reducescatter, [1, 2]),
        (lambda x: hvd.alltoall(x, [RANK, 2 - RANK])[0], [1, 2] if RANK else [2, 2]),
    ]
    x = tf.Variable([1.0, 2.0])

    def gradients():
        with tf.GradientTape(persistent=True) as tape:
            losses = [tf.reduce_sum(call(x)) * (RANK + 1) for call, _ in cases]
        return [tape.gradient(loss, x) for loss in losses]

    for results in both_ways(gradients):
        assert_array_equal(results, [expected for _, expected in cases])


def check_custom_loops_match_one_process():
    """With an embedding, whose gradient is sparse, and batch statistics shared by the ranks."""
    random = np.random.default_rng(0)
    words, y = random.integers(9, size=(3, 8, 2)), random.normal(size=(3, 8, 1)).astype("float32")
    own = slice(4 * RANK, 4 * RANK + 4)

    def train(norm, rows, wrap_tape, wrap_optimizer, compile):
        keras.utils.set_random_seed(1)
        layers = keras.layers
        stages = [layers.Embedding(9, 3), norm(), layers.Flatten(), layers.Dense(1)]
        model = keras.Sequential([keras.Input((2,), dtype="int64"), *stages])
        optimizer = wrap_optimizer(keras.optimizers.SGD(0.01, momentum=0.5))

        @compile
        def step(words, y):
            with wrap_tape(tf.GradientTape()) as tape:
                loss = tf.reduce_mean((model(words, training=True) - y) ** 2)
            grads = tape.gradient(loss, model.trainable_variables)
            assert isinstance(grads[0], tf.IndexedSlices)
            optimizer.apply(grads, model.trainable_variables)

        for batch in zip(words[:, rows], y[:, rows], strict=True):
            step(*batch)
        return np.concatenate([w.ravel() for w in model.get_weights()])

    def same(x):
        return x

    expected = train(keras.layers.BatchNormalization, slice(None), same, same, same)
    for way in [
        (hvd.DistributedGradientTape, same, tf.function),
        (same, SynchronousSGDOptimizer, tf.function),
        (same, hvd.DistributedOptimizer, same),
    ]:
        assert_allclose(train(hvd.SyncBatchNormalization, own, *way), expected, atol=2e-6)


def check_tape_with_local_and_unused_sources():
    sources = {name: tf.Variable(1.0) for name in ("shared", "local", "unused", "rank 0's")}

    def gradients():
        with tf.GradientTape() as tape:
            loss = (sources["shared"] + sources["local"]) * (RANK + 1)
            loss += sources["rank 0's"] if RANK == 0 else 0
        tape = hvd.DistributedGradientTape(tape)
        tape.register_local_source(sources["local"])
        return tape.gradient(loss, sources)

    assert gradients() == {"shared": 1.5, "local": (RANK + 1) / 2, "unused": None, "rank 0's": 0.5}
    # At a second step of the same variables, rank 0 would go on to compare them.
    sources = {name: tf.Variable(1.0) for name in sources}
    if RANK == 0:
        tf.function(gradients)()
    else:
        with pytest.raises(tf.errors.UnknownError, match="Another rank has a gradient"):
            tf.function(gradients)()


def check_a_tape_with_local_layers():
    shared, layer = tf.Variable(1.0), keras.layers.Embedding(2, 1)
    layer.build()
    with hvd.PartialDistributedGradientTape(tf.GradientTape(), local_layers=layer) as tape:
        loss = (shared + layer(tf.constant([1]))) * (RANK + 1)
    sources = [shared, layer.embeddings]
    [(source, local)], [(_, mean)] = tape.get_local_and_global_gradients(
        loss, sources, use_generic_names=True
    )
    assert isinstance(tape, tf.GradientTape) and source is layer.embeddings
    assert (local.values, mean) == ((RANK + 1) / 2, 1.5)


def check_a_loop_that_broadcasts_after_its_first_batch_or_never():
    def train(broadcasts, wrap_tape, optimizer):
        w = tf.Variable([1.0 + RANK])

        @tf.function
        def step(is_first):
            with wrap_tape(tf.GradientTape()) as tape:
                loss = tf.reduce_sum(w) * (RANK + 1)
            optimizer.apply(tape.gradient(loss, [w]), [w])
            if is_first and broadcasts:
                hvd.broadcast_variables([w, *optimizer.variables], 0)

        with kf.tensorflow.original_errors():
            for number in range(20):
                step(number == 0)
        return w.numpy()

    # The broadcast comes between two passes, and must keep rank 1's first.
    summing = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), backward_passes_per_step=2)
    assert train(True, lambda tape: tape, summing) == 1 - 20 * 1.5
    with pytest.raises(kf.MismatchError, match=r"rank 1 have drifted.*broadcast_variables"):
        train(False, hvd.DistributedGradientTape, keras.optimizers.SGD(1.0))


def check_weights_that_are_made_in_a_first_batch_of_many_steps():
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(RANK))
    model, x = keras.Sequential([dense]), np.ones((8, 1))
    model.compile(SynchronousSGDOptimizer(keras.optimizers.SGD(0.0)), "mse", steps_per_execution=8)
    model.fit(x, x, batch_size=1, verbose=0, callbacks=[Broadcast()])
    assert dense.kernel.numpy() == 0


def check_a_tape_in_train_step_gives_callbacks_the_mean():
    class Model(keras.Sequential):
        def train_step(self, data):
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = tf.reduce_sum(self(data))
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.weights)
            return {"own_loss": (-1) ** RANK * tf.cast(self.optimizer.iterations, "float32")}

    model = Model([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1.0), run_eagerly=True)
    plateau = keras.callbacks.ReduceLROnPlateau("own_loss", 0.5, patience=1, mode="min")
    model.fit(np.ones((1, 1)), epochs=3, verbose=0, callbacks=[Broadcast(), plateau])
    assert model.layers[0].bias.numpy() == -(1 + 1 + 0.5)


def check_clipping_by_hand():
    def step(wrap_tape, clip):
        w = tf.Variable([0.0])
        with wrap_tape(tf.GradientTape()) as tape:
            loss = tf.reduce_sum(w) * (8.0 if RANK else -2.0)
        hvd.DistributedOptimizer(keras.optimizers.SGD(1.0)).apply(clip(tape.gradient(loss, w)), [w])
        return w.numpy()

    for clip in [
        lambda grad: tf.clip_by_global_norm([grad], 2.0)[0],
        lambda grad: [tf.clip_by_norm(grad, 2.0)],
        lambda grad: [tf.clip_by_value(grad, -2, 2)],
    ]:
        assert step(hvd.DistributedGradientTape, clip) == pytest.approx(-2)
        with pytest.raises(ValueError, match="global_clipnorm"):
            step(lambda tape: tape, clip)
    assert step(lambda tape: tape, lambda grad: [grad / 3]) == pytest.approx(-1)


def check_different_layers_are_not_paired():
    layers, x = [hvd.SyncBatchNormalization() for _ in range(2)], tf.constant([[0.0], [2.0]])
    with pytest.raises(kf.MismatchError, match="Each SyncBatchNormalization"):
        layers[RANK](x + 100 * RANK, training=True)
    assert layers[RANK].moving_mean.numpy() == 0
    # One rank may make more of them, as by loading a model.
    *_, last = (hvd.SyncBatchNormalization(momentum=0.0) for _ in range(1 + RANK))
    last(x + 100 * RANK, training=True)
    assert last.moving_mean.numpy() == 51
    if RANK == 0:
        hvd.SyncBatchNormalization()


def check_an_embedding_that_accumulates_in_fit():
    def train(optimizer, words, batch_size):
        keras.utils.set_random_seed(1)
        model = keras.Sequential([keras.Input((), dtype="int64"), keras.layers.Embedding(5, 1)])
        model.compile(optimizer, "mse")
        model.fit(words, np.sin(words), batch_size=batch_size, shuffle=False, verbose=0)
        return model.get_weights()[0]

    words, plain = np.arange(16) % 5, keras.optimizers.SGD(0.1)
    result = train(hvd.DistributedOptimizer(plain, backward_passes_per_step=2), words[RANK::2], 2)
    assert_allclose(result, train(keras.optimizers.SGD(0.2), words, 8), atol=1e-6)


def check_an_empty_share_in_a_loop_of_ones_own():
    x, s = np.float32([1, 2, 3]), tf.Variable(0.0)
    sampler = kf.elastic.Sampler(3, global_batch=2, shuffle=False)
    optimizer, expected = SynchronousSGDOptimizer(keras.optimizers.SGD(0.1)), 0
    for indices in sampler.steps():
        with tf.GradientTape() as tape:
            loss = (tf.reduce_mean(x[indices]) * tf.exp(-s) + s) * float(sampler.weight)
        optimizer.apply([tape.gradient(loss, s)], [s])
    for mean in (1.5, 3):
        expected -= 0.1 * (1 - mean * np.exp(-expected))
    assert s.numpy() == pytest.approx(expected)
