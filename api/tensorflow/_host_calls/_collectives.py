"""Collectives on TensorFlow tensors, with gradients. The group is looked up each time one runs.

The gradient is that of the sum of every rank's loss, and makes collective calls of its own.
Their order depends on the shape of a rank's graph, so they are matched by a name, which the forward
call hands them.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from kungfu import Group
from kungfu._core import core_of, join_world
from kungfu.tensorflow._host_calls._graph import host_call, host_tensor

_numbers: WeakKeyDictionary[Any, Iterator[int]] = WeakKeyDictionary()


class CallScope(NamedTuple):
    """The group and the name of a call. The name is None, text or a tensor of UTF-8 bytes."""

    group: Callable[[], Group] = join_world
    name: Any = None

    def rank(self) -> Any:
        return host_tensor(lambda: self.group().rank(), [], tf.int32)

    def size(self) -> Any:
        return host_tensor(lambda: self.group().size(), [], tf.int32)


def as_tensor(x: Any) -> Any:
    if x is None or isinstance(x, tf.RaggedTensor | tf.SparseTensor):
        raise TypeError(f"expected a dense tensor or tf.IndexedSlices, not {type(x).__name__}")
    tensor = tf.convert_to_tensor(x)
    if not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        raise TypeError(
            f"collectives take numbers, not {tensor.dtype.name}. "
            "Use kf.broadcast_object or kf.all_gather_object."
        )
    return tensor


def is_integral(x: Any) -> bool:
    """Whether it holds integers or booleans, and so has no gradient."""
    return not (x.dtype.is_floating or x.dtype.is_complex)


def _collective(
    scope: CallScope,
    forward: Callable[..., Sequence[Any]],
    xs: Sequence[Any],
    shapes: Sequence[Any],
    backward: Callable[..., Sequence[Any]],
    settings: Sequence[Any] = (),
) -> list[Any]:
    """Runs `forward(group, name, *xs, *settings)`, whose gradient is `backward(scope, *grads)`."""
    specs = [tf.TensorSpec(shape, x.dtype) for x, shape in zip(xs, shapes, strict=True)]

    def run(label: Any, *arrays: Any) -> list[Any]:
        group, name = scope.group(), label.tobytes().decode() or None
        results = forward(group, name, *arrays)
        stem = name or f"call {next(_numbers.setdefault(core_of(group).engine, count()))}"
        return [*results, _as_bytes(f"gradient of {stem}")]

    def with_gradient(*xs: Any) -> Any:
        label = scope.name if tf.is_tensor(scope.name) else _as_bytes(scope.name or "")
        *ys, name = host_call(
            run, [label, *xs, *settings], [*specs, tf.TensorSpec([None], tf.uint8)]
        )

        def gradient(*grads: Any) -> list[Any]:
            pairs = zip(grads, ys, strict=True)
            dense = [tf.zeros_like(y) if grad is None else as_tensor(grad) for grad, y in pairs]
            results = zip(backward(CallScope(scope.group, name), *dense), xs, strict=True)
            return [None if is_integral(x) else tf.ensure_shape(y, x.shape) for y, x in results]

        return ys, gradient

    if all(map(is_integral, xs)):
        return list(with_gradient(*xs)[0])
    return list(tf.custom_gradient(with_gradient)(*xs))


def _on_one_tensor(
    scope: CallScope, method: str, x: Any, shape: Any, backward: Callable[..., Any], **options: Any
) -> Any:
    """Runs the group's `method` on `x`. Its gradient is `backward(scope, grad)`."""

    def forward(group: Group, name: str | None, array: Any) -> list[Any]:
        return [getattr(group, method)(array, name=name, **options)]

    return _collective(scope, forward, [x], [shape], lambda *args: [backward(*args)])[0]


def _as_bytes(name: str) -> Any:
    """The name as numbers, since a tape cannot carry a string out of a branch or a loop."""
    return np.frombuffer(str.encode(name), np.uint8)


def _shape_with_any_rows(x: Any) -> Any:
    return tf.TensorShape([None]).concatenate(x.shape[1:])


def all_reduce(x: Any, op: str, scope: CallScope) -> Any:
    x = as_tensor(x)
    backward = partial(_reduction_gradient, x=x, op=op)
    return _on_one_tensor(scope, "all_reduce", x, x.shape, backward, op=op)


def grouped_all_reduce(tensors: Sequence[Any], op: str, scope: CallScope) -> list[Any]:
    xs = [as_tensor(x) for x in tensors]

    def forward(group: Group, name: str | None, *arrays: Any) -> Any:
        return group.grouped_all_reduce(arrays, op=op, name=name)

    def backward(scope: CallScope, *grads: Any) -> list[Any]:
        return [
            None if is_integral(x) else _reduction_gradient(scope, grad, x, op)
            for grad, x in zip(grads, xs, strict=True)
        ]

    return _collective(scope, forward, xs, [x.shape for x in xs], backward)


def _reduction_gradient(scope: CallScope, grad: Any, x: Any, op: str) -> Any:
    if op in ("sum", "avg"):
        return all_reduce(grad, op, scope)
    total = all_reduce(grad, "sum", scope)
    if op != "prod":
        # Ranks that tie share the gradient, as in tf.reduce_max.
        wins = tf.cast(tf.equal(x, all_reduce(x, op, scope)), x.dtype)
        return total * wins / all_reduce(wins, "sum", scope)
    is_zero = tf.equal(x, 0)
    zeros, factor = tf.cast(is_zero, tf.int32), tf.where(is_zero, tf.ones_like(x), x)
    others_have_none = tf.equal(all_reduce(zeros, "sum", scope), zeros)
    others = all_reduce(factor, "prod", scope) / factor
    return total * tf.math.conj(tf.where(others_have_none, others, tf.zeros_like(x)))


def broadcast(x: Any, root: int, scope: CallScope, gradient_op: str = "sum") -> Any:
    x = as_tensor(x)

    def backward(scope: CallScope, grad: Any) -> Any:
        total = all_reduce(grad, gradient_op, scope)
        return tf.where(tf.equal(scope.rank(), root), total, tf.zeros_like(total))

    return _on_one_tensor(scope, "broadcast", x, x.shape, backward, root=root)


def stack(x: Any, scope: CallScope) -> Any:
    x = as_tensor(x)
    shape = tf.TensorShape([None]).concatenate(x.shape)
    return _on_one_tensor(
        scope, "all_gather", x, shape, lambda scope, grad: reduce_scatter(grad, "sum", scope)[0]
    )


def concatenate(x: Any, scope: CallScope, gradient_op: str = "sum") -> Any:
    x = as_tensor(x)

    def backward(scope: CallScope, grad: Any) -> Any:
        rows = tf.shape(x)[0]
        start = tf.reduce_sum(stack(rows, scope)[: scope.rank()])
        return all_reduce(grad, gradient_op, scope)[start : start + rows]

    return _on_one_tensor(scope, "all_gather", x, _shape_with_any_rows(x), backward, concat=True)


def reduce_scatter(x: Any, op: str, scope: CallScope, gradient_times_size: bool = False) -> Any:
    """This rank's rows of the sum or the average."""
    x = as_tensor(x)

    def backward(scope: CallScope, grad: Any) -> Any:
        power = gradient_times_size - (op == "avg")
        return concatenate(grad, scope) * tf.cast(scope.size(), grad.dtype) ** power

    return _on_one_tensor(scope, "reduce_scatter", x, _shape_with_any_rows(x), backward, op=op)


def all_to_all(x: Any, splits: Any, scope: CallScope) -> tuple[Any, Any]:
    """Sends rank r the next `splits[r]` rows. Gives what arrived, and how many rows from each."""
    x, splits = as_tensor(x), tf.cast(splits, tf.int32)

    def swap_counts(group: Group, name: str | None, counts: Any) -> list[Any]:
        if counts.shape != (group.size(),):
            raise ValueError(f"splits must have one entry for each of {group.size()} ranks")
        return [np.asarray(group.all_to_all(counts, name=name))]

    def swap_rows(group: Group, name: str | None, rows: Any, counts: Any) -> list[Any]:
        return [group.all_to_all(rows, splits=counts.tolist(), name=name)]

    def backward(scope: CallScope, grad: Any) -> list[Any]:
        return [all_to_all(grad, received, scope)[0]]

    (received,) = _collective(scope, swap_counts, [splits], [[None]], lambda *_: [None])
    (result,) = _collective(scope, swap_rows, [x], [_shape_with_any_rows(x)], backward, [splits])
    return result, received
