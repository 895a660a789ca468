"""This process as a worker of an elastic job, from one membership to the next."""

from kungfu._core.membership._worker import DroppedError, Worker, detached, own_worker, vote

__all__ = [
    "DroppedError",
    "Worker",
    "detached",
    "own_worker",
    "vote",
]
