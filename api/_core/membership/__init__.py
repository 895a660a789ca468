"""This process as a worker of an elastic job, from one membership to the next.

`_worker` follows the job's record (`kungfu.cluster.membership`), opens a `_session` for each
version, and reports losses and the script's own errors. While the worker is not a member,
`_placeholders` stand in for its world.
"""

from kungfu._core.membership._worker import (
    DroppedError,
    ElasticWorker,
    current_worker,
    detached,
    vote_on_change,
)

__all__ = ["DroppedError", "ElasticWorker", "current_worker", "detached", "vote_on_change"]
