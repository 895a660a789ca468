"""KungFu's TensorFlow ops. They run in eager code and in `tf.function`, but not under XLA."""

from kungfu import barrier as run_barrier
from kungfu import local_rank as current_local_rank
from kungfu import rank as current_rank
from kungfu import size as current_cluster_size
from kungfu.tensorflow.ops import queue
from kungfu.tensorflow.ops._collective import (
    all_gather,
    all_reduce,
    barrier,
    broadcast,
    cluster_size,
    consensus,
    group_all_reduce,
    group_nccl_all_reduce,
    peer_info,
    rank,
)
from kungfu.tensorflow.ops._local import (
    counter,
    defuse,
    exponential_moving_average,
    fuse,
    round_robin,
)
from kungfu.tensorflow.ops._monitors import (
    egress_rates,
    get_peer_latencies,
    global_minimum_spanning_tree,
    global_noise_scale,
)
from kungfu.tensorflow.ops._resizing import resize, resize_cluster_from_url, step_based_schedule
from kungfu.tensorflow.ops._store import (
    request_variable,
    request_variable_with_template,
    save_variable,
    save_variables,
)
from kungfu.tensorflow.ops._topology import (
    get_neighbour_mask,
    monitored_all_reduce,
    set_tree,
    subset_all_reduce,
)

__all__ = [
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "cluster_size",
    "consensus",
    "counter",
    "current_cluster_size",
    "current_local_rank",
    "current_rank",
    "defuse",
    "egress_rates",
    "exponential_moving_average",
    "fuse",
    "get_neighbour_mask",
    "get_peer_latencies",
    "global_minimum_spanning_tree",
    "global_noise_scale",
    "group_all_reduce",
    "group_nccl_all_reduce",
    "monitored_all_reduce",
    "peer_info",
    "queue",
    "rank",
    "request_variable",
    "request_variable_with_template",
    "resize",
    "resize_cluster_from_url",
    "round_robin",
    "run_barrier",
    "save_variable",
    "save_variables",
    "set_tree",
    "step_based_schedule",
    "subset_all_reduce",
]
