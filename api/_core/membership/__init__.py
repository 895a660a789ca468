"""This process as a worker of an elastic job, from one membership to the next.

`_worker` follows the job's record (`kungfu.cluster.membership`), opens a `_session` for each
version, and reports losses and the script's own errors. While the worker is not a member,
`_placeholders` stand in for its world.
"""

from kungfu._core.membership._worker import DroppedError as DroppedError
from kungfu._core.membership._worker import ElasticWorker as ElasticWorker
from kungfu._core.membership._worker import current_worker as current_worker
from kungfu._core.membership._worker import detached as detached
from kungfu._core.membership._worker import vote_on_change as vote_on_change
