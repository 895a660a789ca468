"""A job's store as commands use it: its identity, a client, and how `kungfu-ctl` finds it."""

from kungfu.cli.store._client import StoreAccess, StoreClient, choose_job_id
from kungfu.cli.store._local_jobs import find_local_jobs
from kungfu.cli.store._status_server import QUESTION_KEY, answer_key, serve_status

__all__ = [
    "QUESTION_KEY",
    "StoreAccess",
    "StoreClient",
    "answer_key",
    "choose_job_id",
    "find_local_jobs",
    "serve_status",
]
