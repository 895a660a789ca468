"""`kungfu-ctl resize N`: asks an elastic job for N workers."""

import time
from collections.abc import Mapping
from typing import Any

from kungfu.cli._errors import CommandLineError, LaunchError
from kungfu.cli.flags import Flag, whole_number
from kungfu.cli.subcommands._subcommand import Subcommand, open_job
from kungfu.cluster.environment import parse_duration
from kungfu.cluster.membership import RECORD_KEY, JobRecord, RecordStore, Resize
from kungfu.cluster.stores import Store
from kungfu.native.formatting import count_text


def _resize(words: list[str], values: Mapping[str, Any]) -> None:
    try:
        size = whole_number(0, 2**31)(words[0])
    except ValueError:
        raise CommandLineError(f"{words[0]!r} is not a number of workers") from None
    with open_job(values, elastic_only=True) as store:
        records = RecordStore(store)
        before = records.if_live(store.get(RECORD_KEY))
        if before is None or before.policy.is_fixed:
            raise LaunchError("no elastic job runs in that store. Check -rendezvous and -job-id")
        record = records.apply(Resize(size))
        if not _has_size(record, size):
            present = len(before.live_members)
            print(f"Asked for {count_text(size)}. The job has {present}.", flush=True)
            if "wait" not in values:
                return
            _wait(store, record, size, values["wait"] or float("inf"))
        print(f"The job has {count_text(size)}.")


def _has_size(record: JobRecord, size: int) -> bool:
    return len(record.members) == size and not record.joiners and not record.has_planned_change


def _wait(store: Store, record: JobRecord, size: int, limit: float) -> None:
    raw, deadline, token = None, time.monotonic() + limit, record.token
    while not _has_size(record, size):
        if record.outcome or record.is_closing or record.token != token:
            raise LaunchError(f"the job ended before it had {count_text(size)}")
        if record.size != size:
            raise LaunchError(
                f"the job now aims at {count_text(record.size)}, after a loss or another request. "
                "Its launcher's output says which"
            )
        if (left := deadline - time.monotonic()) <= 0:
            raise LaunchError(
                f"the job has {count_text(len(record.live_members))} after {limit:g}s. The request "
                "stands: it takes effect at a commit, once any new workers are ready"
            )
        raw = store.wait({RECORD_KEY: raw}, min(left, 1.0)).get(RECORD_KEY, raw)
        record = JobRecord.decode(raw) if raw else record


_WAIT = "Return only once the job has changed, and fail after this long, as in -wait 5m."
RESIZE = Subcommand(
    "N",
    "Ask an elastic job for N workers. It changes at a commit.",
    [Flag("wait", "wait", "DURATION", parse_duration, _WAIT)],
    _resize,
)
