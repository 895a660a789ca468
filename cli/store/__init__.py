"""A job's store as commands use it: its identity, a client, and how `kungfu-ctl` finds it."""

from kungfu.cli.store._client import StoreAccess as StoreAccess
from kungfu.cli.store._client import StoreClient as StoreClient
from kungfu.cli.store._client import choose_job_id as choose_job_id
from kungfu.cli.store._local_jobs import LocalJob as LocalJob
from kungfu.cli.store._local_jobs import find_local_jobs as find_local_jobs
from kungfu.cli.store._local_jobs import parse_announcement as parse_announcement
from kungfu.cli.store._status_server import QUESTION_KEY as QUESTION_KEY
from kungfu.cli.store._status_server import answer_key as answer_key
from kungfu.cli.store._status_server import parse_answer as parse_answer
from kungfu.cli.store._status_server import serve_status as serve_status
