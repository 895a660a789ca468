"""`kungfu.tensorflow.ops`, on two ranks."""

import io
from contextlib import redirect_stdout
from unittest.mock import patch

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.framework.function import Defun

import kungfu as kf
import kungfu.python
from kungfu.tensorflow import ops, original_errors
from kungfu.tensorflow.initializer import broadcast_variables
from kungfu.tensorflow.optimizers import SynchronousSGDOptimizer

RANK = kf.rank()
OTHER = 1 - RANK


def traced(function):
    return tf.function(function, autograph=False)


def both_ways(function, *args):
    return function(*args), traced(function)(*args)


def of(rank, dtype="float32"):
    return np.array([[1, 2, 3], [4, 5, 6]]).astype(dtype) * (rank + 1)


def check_collectives():
    def calls(x):
        ops.barrier()
        group = ops.group_all_reduce([x, None, tf.cast(x[0], tf.int64)])
        assert group.pop(1) is None and ops.all_reduce(x).shape == x.shape
        return [
            *ops.peer_info(),
            *(ops.all_reduce(x, op) for op in ("sum", "min", "max", "prod")),
            ops.all_reduce(x[0, 0]),
            ops.all_reduce(x[:0]),
            ops.broadcast(x),
            ops.all_gather(x),
            *group,
            *map(ops.consensus, (x, tf.ones(2), f"rank {RANK}", ["a", "é"])),
        ]

    a, b = of(0), of(1)
    expected = [RANK, 2, a + b, a, b, a * b, 3, a[:0], a, [a, b], a + b, (a + b)[0], 0, 1, 0, 1]
    variable = tf.Variable(of(RANK))
    for results in both_ways(calls, variable):
        for result, value in zip(results, expected, strict=True):
            assert_array_equal(result, value)
    assert_array_equal(variable, of(RANK))

    dtypes = [tf.bfloat16, tf.float16, tf.float64, tf.complex64, tf.int8, tf.bool]
    for results in both_ways(lambda: [ops.all_reduce(tf.ones(3, dtype)) for dtype in dtypes]):
        assert [y.dtype for y in results] == dtypes
        assert [y.numpy().tolist() for y in results] == [[2] * 3] * 5 + [[True] * 3]

    @tf.function  # with AutoGraph, whose loop may run its iterations in parallel
    def in_a_loop():
        results = tf.TensorArray(tf.int32, 30)
        for step in tf.range(30):
            results = results.write(step, ops.all_reduce(step * (RANK + 1)))
        return results.stack()

    assert_array_equal(in_a_loop(), np.arange(30) * 3)


def check_gradients():
    """Against the derivative of the sum of both ranks' losses, taken in one process."""
    cases = [
        (ops.all_reduce, lambda xs: tf.reduce_sum(xs, 0)),
        (lambda x: ops.all_reduce(x, "avg"), lambda xs: tf.reduce_mean(xs, 0)),
        (lambda x: ops.all_reduce(x, "max"), lambda xs: tf.reduce_max(xs, 0)),
        (lambda x: ops.all_reduce(x, "prod"), lambda xs: tf.reduce_prod(xs, 0)),
        (lambda x: ops.group_all_reduce([x, x, [1]])[1], lambda xs: tf.reduce_sum(xs, 0)),
        (ops.broadcast, lambda xs: xs[0]),
        (ops.all_gather, lambda xs: xs),
    ]
    xs = tf.constant([[1.0, 0, 3, 2], [2, 5, 3, -1]])

    def derivatives(loss, x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                value = loss(x)
            first = inner.gradient(value, x)
            squares = tf.reduce_sum(first**2)
        return first, outer.gradient(squares, x)

    for index, (call, reference) in enumerate(cases):
        expected = derivatives(lambda xs, f=reference: tf.reduce_sum(f(xs) ** 2) * 3, xs)

        def own(x, call=call):
            return derivatives(lambda x: tf.reduce_sum(call(x) ** 2) * (RANK + 1), x)

        for first, second in both_ways(own, xs[RANK]):
            assert_allclose(first, expected[0][RANK], err_msg=str(index))
            if index != 3:  # TensorFlow's own second derivative of a product with a zero is NaN.
                assert_allclose(second, expected[1][RANK], err_msg=str(index))


def check_gradients_that_are_ready_in_different_orders():
    def with_slow_gradient(x, size):
        @tf.custom_gradient
        def delay(x):
            return x, lambda grad: grad + tf.reduce_sum(tf.sin(tf.fill([size], 0 * grad)))

        return delay(x)

    @tf.custom_gradient
    def summing_gradients(x):
        return tf.identity(x), ops.all_reduce

    def in_a_branch(x):
        return tf.cond(x > 0, lambda: ops.all_reduce(x), lambda: x)

    def in_a_loop(x):
        def step(count, total):
            return count + 1, total + (ops.all_reduce(x) + summing_gradients(x)) / 4

        return tf.while_loop(lambda count, _: count < 2, step, (0, 0.0))[1]

    for call in (ops.all_reduce, traced(summing_gradients), in_a_branch, in_a_loop):

        def forward(a, b, call=call):
            first = with_slow_gradient(call(a), 10**6 * RANK)
            return first + 10 * with_slow_gradient(call(b), 10**6 * OTHER)

        inputs = [tf.constant(1.0), tf.constant(1.0)]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = traced(forward)(*inputs)
        assert_array_equal(tape.gradient(loss, inputs), [2, 20])


def check_errors():
    def mismatched():
        return ops.all_reduce(tf.ones(RANK + 1))

    with pytest.raises(kf.MismatchError, match=r"float32\[2\]"):
        mismatched()
    with pytest.raises(tf.errors.UnknownError, match="MismatchError"):
        traced(mismatched)()
    with pytest.raises(kf.MismatchError, match=r"float32\[2\]"), original_errors():
        traced(mismatched)()
    with pytest.raises(ZeroDivisionError), original_errors():
        _ = 1 / 0
    with pytest.raises(ValueError, match="jit_compile=False"):
        tf.function(ops.all_reduce, jit_compile=True)(tf.ones(1))
    with pytest.raises(TypeError, match="not string"):
        ops.all_gather("text")
    with pytest.raises(ValueError, match=r"inside a tf\.function"):
        ops.counter()
    with pytest.raises(kf.MismatchError, match="variables differ"):
        broadcast_variables([tf.Variable(1.0) for _ in range(RANK + 1)])
    assert ops.all_reduce(1) == 2


def check_broadcast_variables():
    variables = [tf.Variable(of(RANK)), keras.Variable(RANK + 5, dtype="int64")]

    def eager():
        broadcast_variables(variables)

    for broadcast in (eager, tf.function(eager)):
        variables[0].assign(of(RANK))
        variables[1].assign(RANK + 5)
        broadcast()
        assert_array_equal(variables[0], of(0))
        assert variables[1].numpy() == 5


def check_store_and_queue():
    w = tf.Variable(of(RANK), name="w")

    def exchange(version):
        ops.save_variables([w])
        ops.save_variable(w + tf.cast(version, w.dtype), version, name="more")
        ops.barrier()
        results = [
            ops.request_variable_with_template(OTHER, w),
            ops.request_variable(1 - ops.rank(), version, "more", w.shape, w.dtype),
        ]
        ops.barrier()
        return results

    for results in both_ways(exchange, tf.constant(7)):
        assert_array_equal(results, [of(OTHER), of(OTHER) + 7])
    with pytest.raises(kf.NotSavedError):
        ops.request_variable(OTHER, 8, "more", w.shape, w.dtype)
    with pytest.raises(kf.MismatchError, match=r"is float32\[2, 3\], not int32"):
        ops.request_variable(OTHER, 7, "more", w.shape, tf.int32)
    with pytest.raises(ValueError, match="2 variables are named"):
        ops.save_variables([tf.Variable(1), tf.Variable(2)])

    queue = ops.queue.new_queue(0, 1)
    if RANK == 0:
        both_ways(queue.put, w)
    else:
        assert_array_equal(both_ways(lambda: queue.get(tf.float32, [2, 3])), [of(0)] * 2)
    ops.run_barrier()


def check_local_ops():
    @traced
    def step(x):
        mask = [True, False, True]
        average = ops.exponential_moving_average(x, alpha=0.75)
        return ops.counter(3, 2), average, ops.round_robin(mask), ops.round_robin([False])

    steps = [step(tf.constant(x)) for x in (8.0, 4.0, 3.0)]
    assert_array_equal(steps, [[3, 8, 0, -1], [5, 7, 2, -1], [7, 6, 0, -1]])
    flat = ops.fuse([of(0), 7.0])
    assert_array_equal(flat, np.arange(1, 8))
    assert [y.numpy().tolist() for y in ops.defuse(flat, [(2, 3), ()])] == [of(0).tolist(), 7]


def check_trees():
    x = tf.constant(of(RANK))
    for results in both_ways(lambda: [ops.subset_all_reduce(x, t) for t in ([0, 1], [1, 1])]):
        assert_array_equal(results, [of(RANK), of(0) + of(1)])
    with pytest.raises(ValueError, match="not a forest"):
        ops.subset_all_reduce(x, [1, 0])
    assert ops.set_tree([1, 1]) and ops.all_reduce(1) == 2
    kf.set_strategy("AUTO")
    assert_array_equal(ops.get_neighbour_mask([[0, 1]]), [RANK == 1, RANK == 0])


def check_monitors():
    for edges in both_ways(ops.global_minimum_spanning_tree, [1.0 * RANK, 1.0 * OTHER]):
        assert_array_equal(edges, [[0, 1]])
    for latencies in both_ways(ops.get_peer_latencies):
        assert latencies[RANK] == 0 and 1e3 < latencies[OTHER] < 5e9
    ops.egress_rates()
    kf.sendrecv(np.ones(100), OTHER, OTHER)
    assert (ops.egress_rates().numpy() > 0).tolist() == [RANK == 1, RANK == 0]

    x = tf.constant(of(RANK))
    for results in both_ways(lambda: [ops.monitored_all_reduce(x, t) for t in (None, [1, 1])]):
        assert_array_equal(results, [of(0) + of(1)] * 2)
    ops.monitored_all_reduce(tf.ones(1 << 20))  # So that the speed does not print as 0.00.
    kungfu.python.calc_stats()
    with redirect_stdout(io.StringIO()) as printed:
        kungfu.python.print_strategy_stats()
    assert float(printed.getvalue().split()[-2]) > 0

    # Squared norms of 25 and 16 give G = 7 and S = 72. Then 9 and 9 give G = 9 and S = 0.
    scale = traced(lambda own, mean: ops.global_noise_scale(4, 8, own, mean, alpha=0.5))
    assert_allclose(scale(tf.constant([3.0, 4]), tf.constant([4.0, 0])), 72 / 7, rtol=1e-6)
    assert_allclose(scale(tf.constant([3.0, 0]), tf.constant([0.0, 3])), 36 / 8, rtol=1e-6)


def check_schedule():
    by_count = traced(lambda: ops.step_based_schedule("2:1,4:2"))
    assert [by_count() for _ in range(4)] == [2, 4, 4, 1]
    assert [ops.step_based_schedule("2:1,4:2", step) for step in range(4)] == [2, 4, 4, 1]
    assert_array_equal(both_ways(ops.resize_cluster_from_url), [[False, False]] * 2)


def check_that_calls_in_branches_and_nested_functions_keep_their_order():
    """TensorFlow orders an op that uses a variable only with others that use that variable."""
    variable = tf.Variable(1.0)
    nested = tf.function(lambda x: ops.all_reduce(x * variable))

    @tf.function
    def program(x):
        late = x
        if RANK == 1:
            for _ in range(200):
                late = tf.abs(late)
        branched = tf.cond(late > 0, lambda: ops.all_reduce(late * variable), lambda: late)
        first = ops.all_reduce(10 * x)
        return branched, first, nested(100 * late), ops.all_reduce(1000 * x)

    for _ in range(20):
        assert_array_equal(program(tf.constant(1.0)), [2, 20, 200, 2000])


def check_that_autograph_leaves_our_functions_alone():
    @tf.function
    def calls(x):
        if x > 0:
            x = ops.all_reduce(x)
        return x, ops.current_cluster_size(), ops.round_robin([False, True])

    w = tf.Variable(1.0 + RANK)
    optimizer = SynchronousSGDOptimizer(keras.optimizers.SGD(1.0))
    rewritten = []
    convert = autograph._convert_actual
    with patch.object(
        autograph, "_convert_actual", lambda f, *rest: rewritten.append(f) or convert(f, *rest)
    ):
        assert_array_equal(calls(tf.constant(1)), [2, 2, 1])
    assert [function.__name__ for function in rewritten] == ["calls"]
    # It does rewrite a function that `tf.function` is handed directly.
    assert tf.function(ops.round_robin)([False, True]) == 1
    tf.function(broadcast_variables)([w])
    tf.function(optimizer.apply)([tf.constant(2.0 * RANK)], [w])
    assert w == 0


def check_that_ordering_calls_leaves_other_graphs_working():
    old = Defun(tf.float32)(lambda x: x + 1)
    assert traced(lambda: tf.raw_ops.PartitionedCall(args=[1.0], Tout=[tf.float32], f=old))() == [2]
    data = tf.data.Dataset.from_generator(lambda: [1, 2], tf.int32)
    assert traced(lambda: data.reduce(0, lambda total, x: total + x))() == 3
