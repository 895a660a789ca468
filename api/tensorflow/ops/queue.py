"""A FIFO of tensors from one rank to another."""

from typing import Any

import tensorflow as tf

import kungfu
from kungfu.tensorflow._host_calls._collectives import as_tensor
from kungfu.tensorflow._host_calls._graph import call, call_for_one, plain_python
from kungfu.tensorflow.ops._store import checked

__all__ = ["new_queue"]


class _Queue:
    def __init__(self, queue: kungfu.Queue) -> None:
        self._queue = queue

    @plain_python
    def put(self, x: Any) -> None:
        def put(x: Any) -> list[Any]:
            self._queue.put(x)
            return []

        call(put, [as_tensor(x)], [])

    @plain_python
    def get(self, dtype: Any, shape: Any) -> Any:
        spec = tf.TensorSpec(shape, dtype)
        return call_for_one(
            lambda: checked(self._queue.get(), spec, "The queue's next tensor"), [], dtype, shape
        )


def new_queue(src: int, dst: int) -> _Queue | None:
    """None on the other ranks. Make it outside any `tf.function`."""
    queue = kungfu.new_queue(src, dst)
    return None if queue is None else _Queue(queue)
