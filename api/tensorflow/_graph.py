"""Calls a function of NumPy arrays from TensorFlow code, eager or traced.

The calls block, so all ranks must make them in one order. `tf.function` orders a branch, a loop or a
nested function only by the variables that it uses, so every call writes to one variable. The graphs
that it builds for gradients are not ordered at all, so each call also depends on the one before it
in its graph. A graph thus blocks one thread at a time.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar, cast

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from kungfu.tensorflow._errors import remembering_errors

F = TypeVar("F", bound=Callable[..., Any])

_UNDER_XLA = (
    "KungFu's calls cannot run in code that TensorFlow compiles with XLA. Pass jit_compile=False "
    "to model.compile() or tf.function(). Keras turns XLA on by default when it sees a GPU. "
    "A nested function that makes no KungFu call can keep jit_compile=True."
)


def plain_python(function: F) -> F:
    """Keeps AutoGraph from rewriting `function` and all that it calls."""
    return cast(F, tf.autograph.experimental.do_not_convert(function))


def call(
    function: Callable[..., Sequence[Any]], inputs: Sequence[Any], outputs: Sequence[Any]
) -> list[Any]:
    """`function` gets read-only arrays, and returns new ones of `outputs`' dtypes and shapes."""
    tensors = [tf.convert_to_tensor(x) for x in inputs]
    dtypes = [tf.as_dtype(output.dtype) for output in outputs]

    def run(*values: Any) -> list[Any]:
        pairs = zip(function(*map(_read_only, values)), dtypes, strict=True)
        return [np.asarray(y, dtype.as_numpy_dtype) for y, dtype in pairs]

    if tf.executing_eagerly():
        return [tf.convert_to_tensor(y) for y in run(*tensors)]
    graph = tf.compat.v1.get_default_graph()
    if GraphOrParentsInXlaContext(graph):
        raise ValueError(_UNDER_XLA)

    @remembering_errors()
    def run_and_mark(*values: Any) -> list[Any]:
        return [*run(*values), np.True_]

    with tf.control_dependencies([*getattr(graph, "_kungfu_last_call", []), _take_turn()]):
        # XLA's own error shows this name, if it meets a graph that was traced earlier.
        *results, mark = tf.numpy_function(
            run_and_mark, tensors, [*dtypes, tf.bool], name="KungFuNeedsJitCompileFalse"
        )
    with tf.control_dependencies([mark]):
        graph._kungfu_last_call = [_take_turn()]
    for result, output in zip(results, outputs, strict=True):
        result.set_shape(output.shape)
    return cast(list[Any], results)


def call_for_one(
    function: Callable[..., Any], inputs: Sequence[Any], dtype: Any, shape: Any = ()
) -> Any:
    return call(lambda *xs: [function(*xs)], inputs, [tf.TensorSpec(shape, dtype)])[0]


@cache
def _turns() -> Any:
    with tf.init_scope(), tf.device("CPU"):
        return tf.Variable(0, trainable=False, dtype=tf.int64, name="kungfu_turns")


def _take_turn() -> Any:
    return _turns().assign_add(1, read_value=False)


def _read_only(value: Any) -> Any:
    # The memory is TensorFlow's, and may be a variable's.
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view
