"""How far each rank has come, for a launcher that runs with `-auto-recover`.

The news goes through the job's store, so it needs no port of its own and takes the job's secret.
"""

import json
import os
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from kungfu.cluster.environment._discovery import discover_job
from kungfu.cluster.environment._settings import Settings
from kungfu.cluster.stores._open import open_store
from kungfu.cluster.stores._store import RECONNECT_SECONDS, Store

# Names one start of the job, so that what an earlier start left in the store is not believed.
MONITOR_VARIABLE = "KUNGFU_MONITORED_RUN"
_FORMAT = 1

Event = Literal["begin", "end", "epoch", "trainend"]


@dataclass(frozen=True)
class TrainingProgress:
    batches: int = 0
    in_batch: bool = False
    epochs: int = 0
    finished: bool = False

    def after(self, event: Event) -> "TrainingProgress":
        match event:
            case "begin":
                return replace(self, batches=self.batches + 1, in_batch=True)
            case "end":
                return replace(self, in_batch=False)
            case "epoch":
                return replace(self, epochs=self.epochs + 1)
            case "trainend":
                return replace(self, in_batch=False, finished=True)


def _key(rank: int) -> str:
    return f"monitor/{rank}"


def read_progress(store: Store, run: str, size: int) -> list[TrainingProgress]:
    def decode(raw: bytes | None) -> TrainingProgress:
        with suppress(ValueError, TypeError, RecursionError):
            version, writer, fields = json.loads(raw or b"")
            if (version, writer) == (_FORMAT, run):
                return TrainingProgress(**fields)
        return TrainingProgress()

    return [decode(raw) for raw in store.get_many([_key(rank) for rank in range(size)])]


class _Reporter:
    def __init__(self, run: str) -> None:
        job, settings = discover_job(os.environ), Settings.from_environ(os.environ)
        url, timeout = job.rendezvous or "", settings.link_timeout + RECONNECT_SECONDS
        self._store = open_store(
            url, job_id=job.job_id, secret=job.secret, timeout=timeout, family=settings.family
        )
        self._key, self._run = _key(job.rank), run
        self._progress = TrainingProgress()

    def report(self, event: Event) -> None:
        self._progress = self._progress.after(event)
        self._store.set(self._key, json.dumps([_FORMAT, self._run, vars(self._progress)]).encode())


_lock = threading.Lock()
_reporters: dict[int, _Reporter] = {}  # By process: a forked child must not share the connection.


def report_progress(event: Event) -> None:
    """Tells the launcher of `event`. Without `-auto-recover`, does nothing."""
    if run := os.environ.get(MONITOR_VARIABLE):
        with _lock:
            if os.getpid() not in _reporters:
                _reporters[os.getpid()] = _Reporter(run)
            _reporters[os.getpid()].report(event)
