"""Calls a function of NumPy arrays from a training step, on whichever back end Keras uses."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import keras
import numpy as np

from kungfu.collective.engine import add_fence
from kungfu.tensorflow._host_calls._errors import original_errors, remembering_errors

F = TypeVar("F", bound=Callable[..., Any])
Function = Callable[..., Sequence[Any]]

_this_thread = threading.local()


class Spec(NamedTuple):
    dtype: str
    shape: Any


def dtype_of(x: Any) -> str:
    return cast(str, keras.backend.standardize_dtype(x.dtype))


def is_sparse(x: Any) -> bool:
    """Whether it is a `tf.IndexedSlices`, as the gradient of an embedding is."""
    return hasattr(x, "dense_shape") and hasattr(x, "indices")


def as_dense(x: Any) -> Any:
    if is_sparse(x):
        import tensorflow as tf

        return tf.convert_to_tensor(x)
    return keras.ops.convert_to_tensor(x, sparse=False)


def call(function: Function, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """`function` leaves its arrays alone, and returns new ones of `outputs`' dtypes and shapes."""
    backend = keras.backend.backend()
    if backend == "tensorflow":
        from kungfu.tensorflow._host_calls import _graph

        return _graph.call(function, inputs, outputs)
    dtypes = [dtype_of(output) for output in outputs]

    def run(*values: Any) -> list[Any]:
        pairs = zip(function(*map(keras.ops.convert_to_numpy, values)), dtypes, strict=True)
        return [np.asarray(y, dtype) for y, dtype in pairs]

    tensors = [keras.ops.convert_to_tensor(x) for x in inputs]
    if backend == "jax":
        import jax
        from jax.experimental import io_callback

        # Under jit even a sum of constants is traced, which shows it for a call with no inputs.
        if any(isinstance(x, jax.core.Tracer) for x in [*tensors, jax.numpy.add(0, 0)]):
            pairs = zip(outputs, dtypes, strict=True)
            specs = [jax.ShapeDtypeStruct(output.shape, dtype) for output, dtype in pairs]
            add_fence(_wait_for_steps)
            return list(io_callback(_in_a_step()(run), specs, *tensors, ordered=True))
    settle()
    pairs = zip(run(*tensors), dtypes, strict=True)
    return [keras.ops.convert_to_tensor(y, dtype) for y, dtype in pairs]


@contextmanager
def _in_a_step() -> Iterator[None]:
    _this_thread.is_in_a_step = True
    try:
        with remembering_errors():
            yield
    finally:
        _this_thread.is_in_a_step = False


def _wait_for_steps() -> None:
    """A jitted step returns before it has run, so the script's next call would overtake it."""
    if not getattr(_this_thread, "is_in_a_step", False):
        with original_errors():
            settle()


def branch(condition: Any, if_so: Callable[[], Any], if_not: Callable[[], Any]) -> list[Any]:
    """Unlike `keras.ops.cond`, it does not run a branch again after an error."""
    backend = keras.backend.backend()
    if backend == "tensorflow":
        import tensorflow as tf

        if not tf.executing_eagerly():
            return list(tf.cond(condition, if_so, if_not))
    elif backend == "jax":
        import jax

        if isinstance(condition, jax.core.Tracer):
            return list(jax.lax.cond(condition, if_so, if_not))
    return list(if_so() if condition else if_not())


def settle() -> None:
    """Waits for the steps that JAX still runs in the background, and raises their error."""
    if keras.backend.backend() == "jax":
        import jax
        from jax._src.dispatch import runtime_tokens

        try:
            jax.effects_barrier()
        except Exception:
            # Otherwise every later step would fail with the same error.
            runtime_tokens.clear()
            raise


def plain_python(function: F) -> F:
    """Keeps AutoGraph and `torch.compile` from rewriting `function`."""
    backend = keras.backend.backend()
    if backend == "tensorflow":
        from kungfu.tensorflow._host_calls import _graph

        return _graph.plain_python(function)
    if backend == "torch":
        import torch

        return cast(F, torch.compiler.disable(function))
    return function
