"""Calls a function of NumPy arrays from TensorFlow code, eager or traced.

The calls block, so all ranks must make them in one order. `tf.function` orders a branch, a loop or
a nested function only by the variables that it uses, and the graphs that it builds for a tape not
at all. So as any graph is traced, each op that calls Python, at any depth, is made to wait for the
one before it. A graph thus blocks one thread at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.func_graph import FuncGraph
from tensorflow.python.ops.control_flow_util import GraphOrParentsInXlaContext

from kungfu.tensorflow._host_calls._errors import remembering_errors

F = TypeVar("F", bound=Callable[..., Any])

_UNDER_XLA = (
    "KungFu's calls cannot run in code that TensorFlow compiles with XLA. Pass jit_compile=False "
    "to model.compile() or tf.function(). Keras turns XLA on by default when it sees a GPU. "
    "A nested function that makes no KungFu call can keep jit_compile=True."
)
_create_op = FuncGraph._create_op_internal
_calls_python: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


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
    if GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        raise ValueError(_UNDER_XLA)

    @remembering_errors()
    def run_and_mark(*values: Any) -> list[Any]:
        return [*run(*values), np.True_]  # A call with no results would give an op, not a list.

    # XLA's own error shows this name, if it meets a graph that was traced earlier.
    *results, _ = tf.numpy_function(
        run_and_mark, tensors, [*dtypes, tf.bool], name="KungFuNeedsJitCompileFalse"
    )
    for result, output in zip(results, outputs, strict=True):
        result.set_shape(output.shape)
    return cast(list[Any], results)


def call_for_one(
    function: Callable[..., Any], inputs: Sequence[Any], dtype: Any, shape: Any = ()
) -> Any:
    return call(lambda *xs: [function(*xs)], inputs, [tf.TensorSpec(shape, dtype)])[0]


def _create_op_in_turn(
    graph: Any,
    op_type: str,
    inputs: Any,
    dtypes: Any = None,
    input_types: Any = None,
    name: Any = None,
    attrs: Any = None,
    *more: Any,
    **options: Any,
) -> Any:
    op = _create_op(graph, op_type, inputs, dtypes, input_types, name, attrs, *more, **options)
    if op._get_control_flow_context() is not None:  # TensorFlow 1's branches allow no such edges.
        return op
    if op_type == "PyFunc" or any(map(_has_calls, _functions_in(graph, attrs or {}))):
        if (last := getattr(graph, "_kungfu_last_call", None)) is not None:
            op._add_control_input(last)
        graph._kungfu_last_call = op
        # Otherwise what waits for this graph, once it is inlined, would not wait for the op.
        with graph.control_dependencies([op]):
            graph.control_outputs.append(_create_op(graph, "NoOp", [], [], name="KungFuDone"))
    return op


def _functions_in(graph: Any, attrs: Any) -> list[Any]:
    names = [f.name for value in attrs.values() for f in (value.func, *value.list.func) if f.name]
    return [function for name in names if (function := graph._get_function(name)) is not None]


def _has_calls(function: Any) -> bool:
    if function not in _calls_python:
        is_own = any(node.op == "PyFunc" for node in function.cached_definition.node_def)
        children = getattr(function, "children", ())  # TensorFlow 1's functions list none.
        _calls_python[function] = is_own or any(map(_has_calls, children))
    return _calls_python[function]


# A variable that every call wrote to would need no hook, but would leave a tape's graphs unordered,
# and the gradient of a branch or a loop cannot use one that it has not been handed.
FuncGraph._create_op_internal = _create_op_in_turn


def _read_only(value: Any) -> Any:
    # The memory is TensorFlow's, and may be a variable's.
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view
