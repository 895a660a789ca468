"""A FIFO of tensors from one rank to another."""

from typing import Any

import tensorflow as tf

import kungfu
from kungfu.tensorflow._host_calls._collectives import as_tensor
from kungfu.tensorflow._host_calls._graph import host_call, host_tensor
from kungfu.tensorflow.ops._store import check_spec

__all__ = ["new_queue"]


class _TensorQueue:
    def __init__(self, queue: kungfu.Queue) -> None:
        self._queue = queue

    def put(self, x: Any) -> None:
        host_call(self._queue.put, [as_tensor(x)])

    def get(self, dtype: Any, shape: Any) -> Any:
        spec = tf.TensorSpec(shape, dtype)
        return host_tensor(
            lambda: check_spec(self._queue.get(), spec, "The queue's next tensor"), [], dtype, shape
        )


def new_queue(src: int, dst: int) -> _TensorQueue | None:
    """A queue from `src` to `dst`, or None on other ranks. Make it outside any `tf.function`."""
    queue = kungfu.new_queue(src, dst)
    return None if queue is None else _TensorQueue(queue)
