"""Calls a function of NumPy arrays from TensorFlow code, eager or traced. It needs no Keras."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import tensorflow as tf

from kungfu.tensorflow._host_calls._errors import recording_errors
from kungfu.tensorflow._internals._tensorflow import is_tracing_for_xla

_UNDER_XLA = (
    "KungFu's calls cannot run in code that TensorFlow compiles with XLA. Pass jit_compile=False "
    "to model.compile() or tf.function(). Keras turns XLA on by default when it sees a GPU. "
    "A nested function that makes no KungFu call can keep jit_compile=True."
)


def host_call(
    function: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Any] = ()
) -> list[Any]:
    """Runs `function` on read-only arrays. It returns new ones of `outputs`' dtypes and shapes."""
    tensors = [tf.convert_to_tensor(x) for x in inputs]
    dtypes = [tf.as_dtype(output.dtype) for output in outputs]

    def run(*values: Any) -> list[Any]:
        pairs = zip(function(*map(_read_only, values)) or (), dtypes, strict=True)
        return [np.asarray(y, dtype.as_numpy_dtype) for y, dtype in pairs]

    if tf.executing_eagerly():
        return [tf.convert_to_tensor(y) for y in run(*tensors)]
    if is_tracing_for_xla():
        raise ValueError(_UNDER_XLA)

    @recording_errors()
    def run_and_mark(*values: Any) -> list[Any]:
        return [*run(*values), np.True_]  # A call with no results would give an op, not a list.

    # XLA's own error shows this name, if it meets a graph that was traced earlier.
    *results, _ = tf.numpy_function(
        run_and_mark, tensors, [*dtypes, tf.bool], name="KungFuNeedsJitCompileFalse"
    )
    for result, output in zip(results, outputs, strict=True):
        result.set_shape(output.shape)
    return cast(list[Any], results)


def host_tensor(
    function: Callable[..., Any], inputs: Sequence[Any], dtype: Any, shape: Any = ()
) -> Any:
    """`host_call` for a function with one result."""
    return host_call(lambda *xs: [function(*xs)], inputs, [tf.TensorSpec(shape, dtype)])[0]


def _read_only(value: Any) -> Any:
    # The memory is TensorFlow's, and may be a variable's.
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view
