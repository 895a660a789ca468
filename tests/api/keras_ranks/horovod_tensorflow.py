"""`kungfu.horovod.tensorflow`, on two ranks."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from ops import RANK, both_ways, of

import kungfu.horovod.tensorflow as hvd
from kungfu.horovod.tensorflow.keras.callbacks import MetricAverageCallback
from kungfu.tensorflow.optimizers import SynchronousSGDOptimizer


def check_collectives():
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
            hvd.alltoall(x),
            *hvd.alltoall(x, [2, 0]),
            hvd.allreduce(x, process_set=second) if RANK else of(1),
            [hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op()],
            [hvd.size_op(1), hvd.process_set_included_op(1)],
        ]

    a, b = of(0), of(1)
    mean = (a + b) / 2
    expected = [mean, mean, mean, [126, -1], [mean[0], b[1] / 2, [0] * 3], 2, mean]
    expected += [[*a, b[1]], b, [(a + b)[RANK]], [a[RANK], b[RANK]]]
    expected += [a[:0], [0, 0]] if RANK else [[*a, *b], [2, 2]]
    expected += [b, [RANK, 2, RANK, 2], [1, RANK]]
    for results in both_ways(calls, tf.constant(of(RANK))):
        for result, value in zip(results, expected, strict=True):
            assert_array_equal(result, value)
    hvd.remove_process_set(second)
    with pytest.raises(NotImplementedError, match="only for PyTorch"):
        hvd.allreduce(1.0, op=hvd.Adasum)
    with pytest.raises(ValueError, match="cannot share 3 rows"):
        hvd.alltoall([1, 2, 3])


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
    if RANK == 0:
        tf.function(gradients)()
    else:
        with pytest.raises(tf.errors.UnknownError, match="Another rank has a gradient"):
            tf.function(gradients)()
