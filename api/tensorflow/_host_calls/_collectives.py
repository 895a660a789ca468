"""Collectives on TensorFlow tensors, with gradients. The group is looked up each time one runs.

The gradient is that of the sum of every rank's loss, and makes collective calls of its own.
Their order depends on the shape of a rank's graph, so they are matched by a name, which the forward
call hands them.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from kungfu import Group
from kungfu._core import core_of, join_world
from kungfu.tensorflow._host_calls._graph import call, call_for_one

_numbers: WeakKeyDictionary[Any, Iterator[int]] = WeakKeyDictionary()


class Among(NamedTuple):
    """Who takes part in a call, and its name: None, text or a tensor of UTF-8 bytes."""

    group: Callable[[], Group] = join_world
    name: Any = None

    def rank(self) -> Any:
        return call_for_one(lambda: self.group().rank(), [], tf.int32)

    def size(self) -> Any:
        return call_for_one(lambda: self.group().size(), [], tf.int32)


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


def is_whole(x: Any) -> bool:
    return not (x.dtype.is_floating or x.dtype.is_complex)


def _collective(
    among: Among,
    forward: Callable[..., Sequence[Any]],
    xs: Sequence[Any],
    shapes: Sequence[Any],
    backward: Callable[..., Sequence[Any]],
    settings: Sequence[Any] = (),
) -> list[Any]:
    """Runs `forward(group, name, *xs, *settings)`, whose gradient is `backward(among, *grads)`."""
    specs = [tf.TensorSpec(shape, x.dtype) for x, shape in zip(xs, shapes, strict=True)]

    def run(label: Any, *arrays: Any) -> list[Any]:
        group, name = among.group(), label.tobytes().decode() or None
        results = forward(group, name, *arrays)
        stem = name or f"call {next(_numbers.setdefault(core_of(group).engine, count()))}"
        return [*results, _as_bytes(f"gradient of {stem}")]

    def with_gradient(*xs: Any) -> Any:
        label = among.name if tf.is_tensor(among.name) else _as_bytes(among.name or "")
        *ys, name = call(run, [label, *xs, *settings], [*specs, tf.TensorSpec([None], tf.uint8)])

        def gradient(*grads: Any) -> list[Any]:
            pairs = zip(grads, ys, strict=True)
            dense = [tf.zeros_like(y) if grad is None else as_tensor(grad) for grad, y in pairs]
            results = zip(backward(Among(among.group, name), *dense), xs, strict=True)
            return [None if is_whole(x) else tf.ensure_shape(y, x.shape) for y, x in results]

        return ys, gradient

    if all(map(is_whole, xs)):
        return list(with_gradient(*xs)[0])
    return list(tf.custom_gradient(with_gradient)(*xs))


def _as_bytes(name: str) -> Any:
    """A tape cannot carry a string out of a branch or a loop."""
    return np.frombuffer(str.encode(name), np.uint8)


def _any_rows(x: Any) -> Any:
    return tf.TensorShape([None]).concatenate(x.shape[1:])


def all_reduce(x: Any, op: str, among: Among) -> Any:
    x = as_tensor(x)
    return _collective(
        among,
        lambda group, name, x: [group.all_reduce(x, op=op, name=name)],
        [x],
        [x.shape],
        lambda among, grad: [_reduction_gradient(grad, x, op, among)],
    )[0]


def grouped_all_reduce(tensors: Sequence[Any], op: str, among: Among) -> list[Any]:
    xs = [as_tensor(x) for x in tensors]

    def backward(among: Among, *grads: Any) -> list[Any]:
        return [
            None if is_whole(x) else _reduction_gradient(grad, x, op, among)
            for grad, x in zip(grads, xs, strict=True)
        ]

    return _collective(
        among,
        lambda group, name, *xs: group.grouped_all_reduce(xs, op=op, name=name),
        xs,
        [x.shape for x in xs],
        backward,
    )


def _reduction_gradient(grad: Any, x: Any, op: str, among: Among) -> Any:
    if op in ("sum", "avg"):
        return all_reduce(grad, op, among)
    total = all_reduce(grad, "sum", among)
    if op != "prod":
        # Ranks that tie share the gradient, as in tf.reduce_max.
        wins = tf.cast(tf.equal(x, all_reduce(x, op, among)), x.dtype)
        return total * wins / all_reduce(wins, "sum", among)
    is_zero = tf.equal(x, 0)
    zeros, factor = tf.cast(is_zero, tf.int32), tf.where(is_zero, tf.ones_like(x), x)
    others_have_none = tf.equal(all_reduce(zeros, "sum", among), zeros)
    others = all_reduce(factor, "prod", among) / factor
    return total * tf.math.conj(tf.where(others_have_none, others, tf.zeros_like(x)))


def broadcast(x: Any, root: int, among: Among, gradient_op: str = "sum") -> Any:
    x = as_tensor(x)

    def backward(among: Among, grad: Any) -> list[Any]:
        total = all_reduce(grad, gradient_op, among)
        return [tf.where(tf.equal(among.rank(), root), total, tf.zeros_like(total))]

    return _collective(
        among,
        lambda group, name, x: [group.broadcast(x, root=root, name=name)],
        [x],
        [x.shape],
        backward,
    )[0]


def stack(x: Any, among: Among) -> Any:
    x = as_tensor(x)
    return _collective(
        among,
        lambda group, name, x: [group.all_gather(x, name=name)],
        [x],
        [tf.TensorShape([None]).concatenate(x.shape)],
        lambda among, grad: [reduce_scatter(grad, "sum", among)[0]],
    )[0]


def concatenate(x: Any, among: Among, gradient_op: str = "sum") -> Any:
    x = as_tensor(x)

    def backward(among: Among, grad: Any) -> list[Any]:
        rows = tf.shape(x)[0]
        start = tf.reduce_sum(stack(rows, among)[: among.rank()])
        return [all_reduce(grad, gradient_op, among)[start : start + rows]]

    return _collective(
        among,
        lambda group, name, x: [group.all_gather(x, concat=True, name=name)],
        [x],
        [_any_rows(x)],
        backward,
    )[0]


def reduce_scatter(x: Any, op: str, among: Among, gradient_times_size: bool = False) -> Any:
    """`op` is sum or avg."""
    x = as_tensor(x)

    def backward(among: Among, grad: Any) -> list[Any]:
        power = gradient_times_size - (op == "avg")
        return [concatenate(grad, among) * tf.cast(among.size(), grad.dtype) ** power]

    return _collective(
        among,
        lambda group, name, x: [group.reduce_scatter(x, op=op, name=name)],
        [x],
        [_any_rows(x)],
        backward,
    )[0]


def all_to_all(x: Any, splits: Any, among: Among) -> tuple[Any, Any]:
    """Sends rank r the next `splits[r]` rows. Gives what arrived, and how many rows from each."""
    x, splits = as_tensor(x), tf.cast(splits, tf.int32)

    def swap_counts(group: Group, name: str | None, counts: Any) -> list[Any]:
        if counts.shape != (group.size(),):
            raise ValueError(f"splits must have one entry for each of {group.size()} ranks")
        return [np.asarray(group.all_to_all(counts, name=name))]

    (received,) = _collective(among, swap_counts, [splits], [[None]], lambda *_: [None])
    (result,) = _collective(
        among,
        lambda group, name, x, counts: [group.all_to_all(x, splits=counts.tolist(), name=name)],
        [x],
        [_any_rows(x)],
        lambda among, grad: [all_to_all(grad, received, among)[0]],
        [splits],
    )
    return result, received
