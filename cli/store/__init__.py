"""A job's store as commands use it: its identity, a client, and how `kungfu-ctl` finds it."""

from kungfu.cli.store._client import StoreAccess, StoreClient
from kungfu.cli.store._identity import choose_job_id, choose_secret, fresh_secret
from kungfu.cli.store._local_jobs import find_local_jobs
from kungfu.cli.store._status_server import QUESTION_KEY, answer_key, serve_status

__all__ = [
    "QUESTION_KEY",
    "StoreAccess",
    "StoreClient",
    "answer_key",
    "choose_job_id",
    "choose_secret",
    "find_local_jobs",
    "fresh_secret",
    "serve_status",
]
