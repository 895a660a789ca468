"""Finds ranks on this machine by their journals, for jobs that another launcher started."""

import contextlib
import glob
import os
from typing import Any

from kungfu.cli._errors import LaunchError
from kungfu.cli.output import RankStatus
from kungfu.native.formatting import printable
from kungfu.native.journal_file import JOURNAL_NAME, JournalFile


def find_local_ranks(job_id: str | None) -> list[dict[str, Any]]:
    jobs: dict[str, list[dict[str, Any]]] = {}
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
