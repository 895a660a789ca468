"""KungFu's ops that change the number of ranks. After a change, broadcast from rank 0."""

from itertools import count
from typing import Any

import tensorflow as tf

from kungfu import python
from kungfu.policies import ScheduledSize
from kungfu.tensorflow._host_calls._graph import host_call, host_tensor, plain_python
from kungfu.tensorflow.ops._local import stateful_op


@plain_python
def resize(n: Any) -> Any:
    """Resizes the job to rank 0's `n`. Every rank calls it. Gives whether the job changed."""
    return host_tensor(lambda size: python.resize(size.item())[0], [n], tf.bool)


@plain_python
def resize_cluster_from_url() -> tuple[Any, Any]:
    """Makes the change that has been asked for, if any. Gives (changed, detached)."""
    changed, detached = host_call(python.resize, [], [tf.TensorSpec((), tf.bool)] * 2)
    return changed, detached


@plain_python
def step_based_schedule(config: str, step: Any = None) -> Any:
    """The size that "size:steps,size:steps" gives `step`, or 1 past its end.

    Without `step`, it counts the times that the graph has run.
    """
    schedule, runs = ScheduledSize(config), count()

    def size_at(step: Any) -> int:
        return schedule.size_at(int(step)) or 1

    if step is None:
        return stateful_op("step_based_schedule", lambda: size_at(next(runs)), [], tf.int32)
    return host_tensor(size_at, [step], tf.int32)
