"""`kungfu-ctl status`: shows where each rank is, and who is behind."""

import contextlib
import glob
import json
import os
import time
from collections.abc import Mapping
from typing import Any

from kungfu.cli._errors import LaunchError
from kungfu.cli.flags import Flag, boolean
from kungfu.cli.output import RankStatus
from kungfu.cli.store import QUESTION_KEY, answer_key, parse_answer
from kungfu.cli.subcommands._subcommand import NoJobError, Subcommand, open_job
from kungfu.cluster import StoreError
from kungfu.cluster.membership import JobRecord, RecordStore
from kungfu.cluster.stores import Store
from kungfu.native.formatting import name_ranks, printable
from kungfu.native.journal_file import JOURNAL_NAME, JournalFile

Row = dict[str, Any]

_ANSWER_SECONDS = 4.0
_BLANK: Row = {
    **dict.fromkeys(["rank", "worker", "host", "pid", "version", "state", "call", "seconds"]),
    "is_stopped": False,
    "is_partial": False,
    "open_calls": 0,
    "calls": None,
    "behind": 0,
    "resumes": 0,
    "bad_records": 0,
    "metrics": None,
}


def _status(words: list[str], values: Mapping[str, Any]) -> None:
    try:
        with open_job(values) as store:
            rows = _ask_launchers(store)
    except NoJobError:
        if "pid" in values or not (rows := _find_local_ranks(values.get("job_id"))):
            raise
        elsewhere = set(range(max(row["size"] for row in rows))) - {row["rank"] for row in rows}
        rows += [{"rank": rank, "state": "not on this machine"} for rank in elsewhere]
    print(format_status(rows, as_json=bool(values.get("json"))))


def format_status(rows: list[Row], *, as_json: bool) -> str:
    rows = _summarise(rows)
    if as_json:
        return json.dumps({"format": "kungfu-status", "version": 1, "ranks": rows}, indent=2)
    return "\n".join([*_table(rows), *_findings(rows)])


def _ask_launchers(store: Store) -> list[Row]:
    record: JobRecord | None = None
    silent: set[int] = set()
    token, deadline = os.urandom(16), time.monotonic() + _ANSWER_SECONDS
    rows: list[Row] = []
    answers = 0
    try:
        while (silent or record is None) and (left := deadline - time.monotonic()) > 0:
            # Each time, since another command may have put its own question in place of ours.
            store.set(QUESTION_KEY, token)
            key = answer_key(token, answers)
            if answer := store.wait({key: None}, min(left, 0.7)).get(key):
                rows, answers = rows + parse_answer(answer), answers + 1
                # Before a launcher has answered, the record may be an earlier job's.
                if record is None and (record := RecordStore(store).read()):
                    silent = {worker.id for worker in record.all_workers() if worker.should_run}
                silent -= {row["worker"] for row in rows}
    finally:
        with contextlib.suppress(StoreError):
            for key in [QUESTION_KEY, *(answer_key(token, number) for number in range(answers))]:
                store.delete(key)
    if record is None:
        raise LaunchError(
            f"no worker was reported within {_ANSWER_SECONDS:g}s. The job may be still starting, "
            "or over. If not, check -rendezvous and -job-id"
        )
    return _as_recorded(rows, record)


def _find_local_ranks(job_id: str | None) -> list[Row]:
    """Finds ranks on this machine by their journals, for jobs that another launcher started."""
    jobs: dict[str, list[Row]] = {}
    for folder in glob.glob("/proc/[0-9]*"):
        if journal := _look_into(folder):
            header = journal.header
            is_ours = header.get("scope") == os.environ.get("KUNGFU_CTL_SCOPE", "")[:200]
            if is_ours and job_id in (None, header["job_id"]):
                row = journal.status() | {"host": header["host"]}
                jobs.setdefault(header["job_id"], []).append(row)
    if len(jobs) > 1:
        lines = [f"  -job-id {printable(name)}" for name in jobs]
        raise LaunchError("\n".join(["several jobs have ranks here. Choose one:", *lines]))
    return next(iter(jobs.values()), [])


def _look_into(folder: str) -> RankStatus | None:
    with contextlib.suppress(OSError):
        if os.stat(folder).st_uid != os.geteuid():
            return None
        for path in glob.glob(f"{folder}/fd/*"):
            with contextlib.suppress(OSError):
                if os.readlink(path).startswith(f"/memfd:{JOURNAL_NAME} "):
                    with open(path, "rb") as file:
                        look = JournalFile(file.fileno()).read_updates()
                    # A launcher's agent holds its workers' journals too.
                    if folder == f"/proc/{look['header'].get('pid')}":
                        (journal := RankStatus()).update(look)
                        return journal
    return None


def _as_recorded(rows: list[Row], record: JobRecord) -> list[Row]:
    """Takes ranks from the record, which knows a silent worker's, and that a leaver has none."""
    by_worker = {row["worker"]: row for row in rows}
    for worker in record.all_workers():
        if worker.should_run or worker.id in by_worker:
            silent = {"worker": worker.id, "host": worker.host, "state": "no answer"}
            row = by_worker.setdefault(worker.id, silent)
            if record.policy.is_fixed or worker.id in record.members:
                row["rank"] = record.expected_place(worker)[0]
            else:
                row |= {"rank": None, "state": worker.status.value}
    return list(by_worker.values())


def _summarise(rows: list[Row]) -> list[Row]:
    """Sorts the rows, and counts the calls that another rank has begun and each has not."""
    furthest: dict[str, int] = {}
    for row in rows:
        for name, group in row.get("groups", {}).items():
            # Journals are not read at one instant, so only an open call shows that anyone waits.
            if group["open"]:
                furthest[name] = max(furthest.get(name, 0), group["begun"])
    summary = []
    for row in rows:
        own = {key: row.get(key, blank) for key, blank in _BLANK.items()}
        if groups := row.get("groups"):
            own["calls"] = sum(group["begun"] for group in groups.values())
            own["behind"] = sum(max(furthest.get(n, 0) - g["begun"], 0) for n, g in groups.items())
        summary.append(own)
    return sorted(summary, key=lambda row: (row["rank"] is None, row["rank"], row["worker"] or 0))


def _table(rows: list[Row]) -> list[str]:
    counts = ["behind", *(key for key in ("resumes", "bad_records") if any(r[key] for r in rows))]
    cells = [["RANK", "HOST", "PID", "VERSION", "CALLS", *map(str.upper, counts), "FOR", "WHERE"]]
    for row in rows:
        where = row["state"]
        if row["call"] and where in ("in a call", "between calls"):
            more = f", and {row['open_calls'] - 1} more" * (row["open_calls"] > 1)
            where = f"{'in' if row['open_calls'] else 'after'} {row['call']}{more}"
        plain = [row[key] for key in ("rank", "host", "pid", "version", "calls")]
        plain += [row[key] or None for key in counts]
        seconds = None if row["seconds"] is None else f"{row['seconds']:.1f}s"
        shown = [*plain, seconds, "STOPPED " * row["is_stopped"] + where]
        cells.append(["-" if cell is None else printable(str(cell)) for cell in shown])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]


def _findings(rows: list[Row]) -> list[str]:
    ranked = [row for row in rows if row["rank"] is not None]
    is_joining = any(row["state"] == "joining" for row in ranked)
    findings = {
        "Behind": [r for r in ranked if r["behind"] or (is_joining and r["state"] == "starting")],
        "Stopped by a signal or a debugger": [row for row in ranked if row["is_stopped"]],
        "In too many groups, so some calls are not shown": [r for r in ranked if r["is_partial"]],
        "No answer from the host of": [row for row in ranked if row["state"] == "no answer"],
    }
    return [
        f"{title}: {name_ranks(row['rank'] for row in found)}."
        for title, found in findings.items()
        if found
    ]


STATUS = Subcommand(
    "",
    "Show where each rank is, and who is behind. It works when ranks are frozen.",
    [Flag("json", "json", "", boolean, "Print JSON in place of the table.")],
    _status,
)
