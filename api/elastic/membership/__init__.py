"""This process as a worker of an elastic job, from one membership to the next."""

from kungfu.elastic.membership._resizing import change_if_due, propose_size
from kungfu.elastic.membership._worker import DroppedError, Worker, detached, own_worker, vote

__all__ = [
    "DroppedError",
    "Worker",
    "change_if_due",
    "detached",
    "own_worker",
    "propose_size",
    "vote",
]
