"""Holds this process's journal of calls, and its metrics if they are on. Both outlast sessions."""

import atexit
import logging
import os
import sys
import threading
import time
from collections import Counter
from typing import TYPE_CHECKING

from kungfu._core._exit_status import uncaught_error
from kungfu.cluster.environment import Job, Settings
from kungfu.native import Journal
from kungfu.native.formatting import describe_last_calls
from kungfu.native.journal_file import JOURNAL_VARIABLE
from kungfu.transport.connections import replace_with_null

if TYPE_CHECKING:
    from kungfu._core._metrics import Metrics

logger = logging.getLogger("kungfu")

journal: Journal | None = None
metrics: "Metrics | None" = None
# The totals of every router that this process has had.
_link_faults: Counter[str] = Counter()
_lock = threading.Lock()


def note_joining(job: Job, settings: Settings) -> None:
    """Records the rank that this process is about to take. The first call starts the observers."""
    global journal, metrics
    with _lock:
        if journal is None:
            try:
                journal = Journal(os.getenv(JOURNAL_VARIABLE, ""), is_precise=settings.monitoring)
            except OSError as error:
                logger.info("rank %d keeps no journal of its calls: %s", job.rank, error)
        if settings.monitoring and metrics is None:
            from kungfu._core._metrics import Metrics

            metrics = Metrics(job, settings.monitoring_period, journal, _link_faults)
    if metrics is not None:
        metrics.note_job(job)
    if journal is not None:
        journal.rank = job.rank
        journal.update_header(
            job_id=job.job_id[:200],
            scope=os.environ.get("KUNGFU_CTL_SCOPE", "")[:200],
            host=job.host,
            rank=job.rank,
            size=job.size,
            version=job.version,
            metrics=metrics and metrics.url,
            state="joining",
            since_ns=time.monotonic_ns(),
        )


def count_link_faults(resumes: int, bad_records: int) -> None:
    """Adds to the process's totals, and keeps those in the journal."""
    with _lock:
        _link_faults.update(resumes=resumes, bad_records=bad_records)
        if journal is not None:
            journal.update_header(**_link_faults)


def note_joined() -> None:
    if journal is not None:
        journal.update_header(state="joined", since_ns=time.monotonic_ns())


# Registered on import, so that it runs after the rank has left and its calls have ended.
@atexit.register
def _print_last_calls_if_failing() -> None:
    if journal is None or uncaught_error() is None or hasattr(sys, "ps1"):
        return
    entries, _ = journal.file.take_entries()
    entries += [track.oldest for track in journal.file.tracks() if track.oldest]
    if entries:
        calls = describe_last_calls(entries, time.monotonic_ns())
        logger.warning("The last calls of rank %d:\n%s", journal.rank, calls)
        journal.update_header(has_printed=True)


def _after_fork() -> None:
    global journal, metrics, _link_faults, _lock
    if journal is not None:
        replace_with_null([journal.file.descriptor])
    if metrics is not None:
        metrics.abandon_after_fork()
    journal, metrics, _link_faults, _lock = None, None, Counter(), threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
