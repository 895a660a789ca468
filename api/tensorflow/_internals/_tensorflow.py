"""TensorFlow's private interfaces. Importing this module orders the Python calls of every graph.

KungFu's calls block, so all ranks must make them in one order. `tf.function` orders a branch, a
loop or a nested function only by the variables that it uses, and the graphs that it builds for a
tape not at all. So as any graph is traced, each op that calls Python, at any depth, is made to wait
for the one before it. A graph thus blocks one thread at a time.

A variable that every call wrote to would need no patch, but would leave a tape's graphs unordered,
and the gradient of a branch or a loop cannot use one that it has not been handed.
"""

from pkgutil import resolve_name
from typing import Any
from weakref import WeakKeyDictionary

import tensorflow as tf

from kungfu._frameworks._probe import require_names

_FUNCTION = "tensorflow.python.eager.polymorphic_function.atomic_function.AtomicFunction"
_AUTOGRAPH = "tensorflow.python.autograph.core.config"
_NAMES = {
    "tensorflow:__internal__": ["get_enclosing_xla_context"],
    "tensorflow:__internal__.FuncGraph": [
        "_create_op_internal",
        "_get_function",
        "control_outputs",
    ],
    "tensorflow:Operation": ["_add_control_input", "_get_control_flow_context"],
    _AUTOGRAPH: ["CONVERSION_RULES", "DoNotConvert"],
    _FUNCTION: ["cached_definition", "children"],
}
require_names(tf, "2.22", _NAMES)

# As with NumPy and Keras, AutoGraph is to call our functions without rewriting them.
_autograph = resolve_name(_AUTOGRAPH)
_autograph.CONVERSION_RULES += (_autograph.DoNotConvert("kungfu"),)

_create_op = tf.__internal__.FuncGraph._create_op_internal
_calls_python: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def is_tracing_for_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def _create_ordered_op(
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


tf.__internal__.FuncGraph._create_op_internal = _create_ordered_op
