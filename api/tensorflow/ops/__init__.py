"""KungFu's TensorFlow ops. They run in eager code and in `tf.function`, but not under XLA."""

from kungfu import barrier as run_barrier
from kungfu import local_rank as current_local_rank
from kungfu import rank as current_rank
from kungfu import size as current_cluster_size
from kungfu.tensorflow.ops import _collective, _local, _store, _topology, queue
from kungfu.tensorflow.ops._collective import *  # noqa: F403
from kungfu.tensorflow.ops._local import *  # noqa: F403
from kungfu.tensorflow.ops._store import *  # noqa: F403
from kungfu.tensorflow.ops._topology import *  # noqa: F403

__all__ = ["current_cluster_size", "current_local_rank", "current_rank", "queue", "run_barrier"]
__all__ += _collective.__all__ + _local.__all__ + _store.__all__ + _topology.__all__
