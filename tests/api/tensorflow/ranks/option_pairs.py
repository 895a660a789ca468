"""Each two options of each optimizer against one process, and variables that stay on their rank.

On TensorFlow the first gradient is sparse.
"""

from functools import partial
from itertools import product

import keras
import numpy as np
import pytest
from keras.optimizers import SGD, Adam, LossScaleOptimizer
from numpy.testing import assert_allclose, assert_array_equal
from training import BACKEND, BATCH, RANK, X, Y, fit, new_model, weights_of

import kungfu as kf
import kungfu.horovod.keras as hvd
from kungfu.tensorflow import optimizers
from support.pairs import in_pairs, naming

if BACKEND == "tensorflow":
    import tensorflow as tf

PLAIN = {
    "momentum": partial(SGD, 0.1, momentum=0.5),
    "Adam": partial(Adam, 0.1, epsilon=0.1, weight_decay=0.1),
    "clipnorm": partial(SGD, 0.1, clipnorm=0.5),
    "global_clipnorm": partial(SGD, 0.1, global_clipnorm=0.5),
}
SCALE = 4.0
COMPILED = [False, True] if BACKEND == "tensorflow" else [False]


def gradients(ranks, numbers, factor=1, *, is_sparse=True):
    """Of a table and a vector, summed over these ranks' passes. Some of the rows repeat."""
    pairs = list(product(ranks, numbers))
    rows = [row for rank, number in pairs for row in (rank, number, number)]
    noise = np.array([np.random.default_rng(pair).normal(size=(4, 2)) for pair in pairs]) * factor
    values, vector = noise[:, :3].reshape(-1, 2), noise[:, 3].sum(0)
    if is_sparse and BACKEND == "tensorflow":
        values, vector = tensors([values, vector])
        return [tf.IndexedSlices(values, tf.constant(rows), tf.constant([5, 2])), vector]
    return tensors([np.eye(5)[rows].T @ values, vector])


def new_variables():
    return [keras.Variable(np.ones(shape, "float32")) for shape in [(5, 2), 2]]


def tensors(arrays):
    return [keras.ops.convert_to_tensor(x, "float32") for x in arrays]


def step(optimizer, variables, grads):
    if BACKEND != "jax":
        optimizer.apply(grads, variables)
        return
    # There, Keras's loss scaling works only without state.
    state, weights = ([x.value for x in part] for part in (optimizer.variables, variables))
    weights, state = optimizer.stateless_apply(state, grads, weights)
    for variable, value in zip([*variables, *optimizer.variables], weights + state, strict=True):
        variable.assign(value)


def train(optimizer, variables, passes, *, loss_scale, compiled=False):
    if loss_scale:
        optimizer = LossScaleOptimizer(optimizer, initial_scale=SCALE)
    optimizer.build(variables)

    apply = partial(step, optimizer, variables)
    apply = tf.function(apply) if compiled else apply
    for number in range(2 * passes):
        apply(gradients([RANK], [number], SCALE if loss_scale else 1))
    return [variable.numpy() for variable in variables]


def check_pairs_of_horovods_options():
    first = hvd.add_process_set([0])

    def is_valid(op, gradient_predivide_factor, plain, local, **_):
        if local and plain == "global_clipnorm":
            return False
        return op == hvd.Average or gradient_predivide_factor == 1

    for case in in_pairs(
        is_valid,
        op=[hvd.Average, hvd.Sum],
        compression=[hvd.Compression.none, hvd.Compression.fp16],
        sparse_as_dense=[False, True],
        gradient_predivide_factor=[1, 3],
        backward_passes_per_step=[1, 2],
        average_aggregated_gradients=[False, True],
        scale_local_gradients=[True, False],
        process_set=[hvd.global_process_set, first],
        plain=list(PLAIN),
        local=[(), (0,), (1,)],
        loss_scale=[False, True],
        compiled=COMPILED,
    ):
        options = dict(case)
        plain, local, loss_scale, compiled = map(options.pop, list(case)[-4:])
        passes, members = case["backward_passes_per_step"], case["process_set"]
        ranks = members.ranks if members.included() else [RANK]
        reference, expected = PLAIN[plain](), new_variables()
        factor = 1 / passes if case["average_aggregated_gradients"] else 1
        shared = factor / (len(ranks) if case["op"] == hvd.Average else 1)
        own = factor / (len(ranks) if case["scale_local_gradients"] else 1)
        # Keras's norm of a sparse gradient does not add up repeated rows, unless it accumulates.
        is_sparse = passes == 1 and (0 in local or not case["sparse_as_dense"])
        for numbers in np.arange(2 * passes).reshape(2, -1):
            grads = gradients(ranks, numbers, shared, is_sparse=is_sparse)
            for index in local:
                grads[index] = gradients([RANK], numbers, own, is_sparse=is_sparse)[index]
            reference.apply(grads, expected)
        with naming(case):
            optimizer, variables = (
                hvd.DistributedOptimizer(PLAIN[plain](), **options),
                new_variables(),
            )
            for index in local:
                optimizer.register_local_var(variables[index])
            results = train(optimizer, variables, passes, loss_scale=loss_scale, compiled=compiled)
            atol = 2e-6 if case["compression"] is hvd.Compression.none else 2e-3
            for result, variable in zip(results, expected, strict=True):
                assert_allclose(result, variable.numpy(), atol=atol)
    hvd.remove_process_set(first)


def check_pairs_of_the_other_optimizers_options():
    """Two ranks that gossip, or average at every step, hold the mean of their own steps."""
    synchronous = {
        optimizers.SynchronousSGDOptimizer: {},
        optimizers.MonitorGradientVarianceOptimizer: {"verbose": False},
        optimizers.AdaptiveSGDOptimizer: {"change_step": 0},
    }
    averaging = {
        optimizers.LocalSGDOptimizer: {"period": 1},
        optimizers.StochasticGradientPushOptimizer: {},
    }
    for case in in_pairs(
        lambda wrap, compiled, **_: wrap in synchronous or not compiled,
        wrap=[*synchronous, *averaging],
        plain=["Adam", "global_clipnorm"],
        passes=[1, 2],
        loss_scale=[False, True],
        compiled=COMPILED,
    ):
        wrap, plain, passes, loss_scale, compiled = case.values()
        references = [(PLAIN[plain](), new_variables()) for _ in range(2)]
        for numbers in np.arange(2 * passes).reshape(2, -1):
            for rank, (reference, variables) in enumerate(references):
                ranks = [0, 1] if wrap in synchronous else [rank]
                grads = gradients(ranks, numbers, 1 / passes / len(ranks), is_sparse=passes == 1)
                reference.apply(grads, variables)
            for a, b in zip(*(variables for _, variables in references), strict=True):
                a.assign(mean := (a.numpy() + b.numpy()) / 2)
                b.assign(mean)
        with naming(case):
            optimizer = PLAIN[plain](gradient_accumulation_steps=passes if passes > 1 else None)
            wrap(optimizer, **(synchronous | averaging)[wrap])
            results = train(
                optimizer, new_variables(), passes, loss_scale=loss_scale, compiled=compiled
            )
            for result, variable in zip(results, references[0][1], strict=True):
                assert_allclose(result, variable.numpy(), atol=2e-6)


def check_local_layers_through_two_fits():
    """Against one process, with a shared body and a head for each rank."""
    model = new_model(SGD(), seed=RANK)
    body, head = model.layers
    optimizer = hvd.PartialDistributedOptimizer(SGD(0.1, momentum=0.5), local_layers=head)
    model.compile(optimizer, "mse")
    broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=head.weights)
    fit(model, broadcast)
    fit(model, broadcast)
    assert broadcast.broadcast_done and optimizer.process_set is hvd.global_process_set

    shared = new_model(SGD()).layers[0]
    heads = [new_model(SGD(), seed=rank).layers[1] for rank in (0, 1)]
    both = keras.Input((2, 4))
    outputs = keras.ops.stack([heads[rank](shared(both[:, rank])) for rank in (0, 1)], 1)
    reference = keras.Model(both, outputs)
    reference.compile(SGD(0.1, momentum=0.5), "mse")
    x, y = (z.swapaxes(1, 2).reshape(-1, 2, z.shape[-1]) for z in (X, Y))
    reference.fit(x, y, batch_size=BATCH, epochs=2, shuffle=False, verbose=0)
    assert_allclose(weights_of(body), weights_of(shared), atol=2e-6)
    assert_allclose(weights_of(head), weights_of(heads[RANK]), atol=2e-6)


def check_a_local_overflow_is_skipped_by_both():
    local, shared = variables = new_variables()
    optimizer = LossScaleOptimizer(hvd.DistributedOptimizer(SGD(1.0)), initial_scale=SCALE)
    optimizer.register_local_var(local)
    optimizer.build(variables)
    step(optimizer, variables, tensors([np.full((5, 2), np.inf if RANK else 1), np.ones(2)]))
    assert_array_equal(shared.numpy(), 1)
    assert kf.consensus(local.numpy()) and optimizer.dynamic_scale.numpy() == SCALE / 2


def check_misuse_raises_horovods_errors():
    clipping, variables = hvd.DistributedOptimizer(SGD(global_clipnorm=1)), new_variables()
    clipping.register_local_var(variables[0])
    unbuilt, partly = keras.layers.Dense(1), partial(hvd.PartialDistributedOptimizer, SGD())
    for kind, text, call in [
        (ValueError, "Average or", lambda: hvd.DistributedOptimizer(SGD(), op=hvd.Adasum)),
        (ValueError, "groups must", lambda: hvd.DistributedOptimizer(SGD(), groups=-1)),
        (ValueError, "Keras layers", lambda: partly(local_layers=variables)),
        (ValueError, "Build it first", lambda: partly(local_layers=unbuilt)),
        (
            ValueError,
            "be variables",
            lambda: hvd.callbacks.BroadcastGlobalVariablesCallback(0, "", [1]),
        ),
        (ValueError, "global_clipnorm", lambda: clipping.apply(tensors(variables), variables)),
        (ValueError, "built first", lambda: hvd.elastic.KerasState(keras.Sequential([unbuilt]))),
        (RuntimeError, "broadcast_variables", lambda: hvd.broadcast_global_variables(0)),
    ]:
        with pytest.raises(kind, match=text):
            call()
