"""Calls a function of NumPy arrays from a training step, on whichever back end Keras uses."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import keras
import numpy as np

from kungfu.collective.engine import add_pre_call_hook
from kungfu.tensorflow._host_calls._errors import original_errors, recording_errors
from kungfu.tensorflow._tensors import dtype_of

BACKEND = keras.backend.backend()
if BACKEND == "tensorflow":
    import tensorflow as tf

    from kungfu.tensorflow._host_calls import _graph
elif BACKEND == "jax":
    import jax
    from jax.core import Tracer
    from jax.experimental import io_callback

    from kungfu.tensorflow._internals._jax import forget_failed_steps
elif BACKEND == "torch":
    import torch

F = TypeVar("F", bound=Callable[..., Any])
HostFunction = Callable[..., Sequence[Any]]

_this_thread = threading.local()


def host_call(function: HostFunction, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """Runs `function`, which only reads its arrays, for new ones shaped and typed as `outputs`."""
    if BACKEND == "tensorflow":
        return _graph.host_call(function, inputs, outputs)
    dtypes = [dtype_of(output) for output in outputs]

    def run(*values: Any) -> list[Any]:
        pairs = zip(function(*map(keras.ops.convert_to_numpy, values)), dtypes, strict=True)
        return [np.asarray(y, dtype) for y, dtype in pairs]

    tensors = [keras.ops.convert_to_tensor(x) for x in inputs]
    # Under jit even a sum of constants is traced, which shows it for a call with no inputs.
    if BACKEND == "jax" and any(isinstance(x, Tracer) for x in [*tensors, jax.numpy.add(0, 0)]):
        pairs = zip(outputs, dtypes, strict=True)
        specs = [jax.ShapeDtypeStruct(output.shape, dtype) for output, dtype in pairs]
        add_pre_call_hook(_wait_for_steps)
        return list(io_callback(_in_a_step()(run), specs, *tensors, ordered=True))
    wait_for_jax()
    pairs = zip(run(*tensors), dtypes, strict=True)
    return [keras.ops.convert_to_tensor(y, dtype) for y, dtype in pairs]


def host_scalar(function: Callable[..., Any], inputs: Sequence[Any], dtype: str) -> Any:
    """`host_call` for a function that returns one number."""
    return host_call(lambda *xs: [function(*xs)], inputs, [keras.KerasTensor((), dtype)])[0]


@contextmanager
def _in_a_step() -> Iterator[None]:
    _this_thread.is_in_a_step = True
    try:
        with recording_errors():
            yield
    finally:
        _this_thread.is_in_a_step = False


def _wait_for_steps() -> None:
    """Keeps the script's next call from overtaking a jitted step, which returns before it runs."""
    if not getattr(_this_thread, "is_in_a_step", False):
        with original_errors():
            wait_for_jax()


def branch(condition: Any, if_so: Callable[[], Any], if_not: Callable[[], Any]) -> list[Any]:
    """As `keras.ops.cond`, but it does not run a branch again after an error."""
    if BACKEND == "tensorflow" and not tf.executing_eagerly():
        return list(tf.cond(condition, if_so, if_not))
    if BACKEND == "jax" and isinstance(condition, Tracer):
        return list(jax.lax.cond(condition, if_so, if_not))
    return list(if_so() if condition else if_not())


def wait_for_jax() -> None:
    """Waits for the steps that JAX still runs in the background, and raises their error."""
    if BACKEND == "jax":
        try:
            jax.effects_barrier()
        except Exception:
            forget_failed_steps()
            raise


def plain_python(function: F) -> F:
    """Keeps `torch.compile` from rewriting `function`. AutoGraph leaves all of ours alone."""
    return cast(F, torch.compiler.disable(function)) if BACKEND == "torch" else function
