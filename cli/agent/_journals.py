"""The journals of an agent's workers. The agent holds them, so they outlast a worker's death."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from kungfu.native.journal_file import (
    FORMAT,
    JOURNAL_VARIABLE,
    SHORT_RING,
    JournalFile,
    create_journal,
)

_TIMELINE_PERIOD = 0.1


class WorkerJournals:
    """Creates each worker's journal, and sends the launcher what it holds."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send
        self._files: dict[int, JournalFile] = {}
        self._next_read = 0.0

    def open(self, worker: int, ring: int) -> dict[str, str]:
        """Returns a variable with a new journal's path, which survives wrapper scripts."""
        try:
            descriptor = create_journal(ring)
        except OSError:
            return {JOURNAL_VARIABLE: ""}
        self._files[worker] = JournalFile(descriptor)
        inode = os.fstat(descriptor).st_ino
        return {JOURNAL_VARIABLE: f"{FORMAT}:{inode}:/proc/{os.getpid()}/fd/{descriptor}"}

    @property
    def has_timeline(self) -> bool:
        return any(file.ring > SHORT_RING for file in self._files.values())

    def report_if_due(self) -> None:
        if self.has_timeline and time.monotonic() >= self._next_read:
            self.report_all()
            self._next_read = time.monotonic() + _TIMELINE_PERIOD

    def report_all(self) -> None:
        for worker, file in self._files.items():
            self._send("journal", worker=worker, is_last=False, **file.read_updates())

    def close(self, worker: int) -> None:
        if file := self._files.pop(worker, None):
            self._send("journal", worker=worker, is_last=True, **file.read_updates())
            os.close(file.descriptor)
