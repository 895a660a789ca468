"""Writes the calls in journals as a Chrome trace, which is whole JSON after every write."""

import contextlib
import errno
import fcntl
import json
import os
import queue
import stat
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from kungfu.native.formatting import name_ranks
from kungfu.native.journal_file import JournalEntry

__all__ = ["Timeline"]

_TAIL = b"\n]}\n"
_MAX_QUEUED = 500_000
_CLOSE_SECONDS = 30.0

TraceEvent = dict[str, Any]


class Timeline:
    """A trace file, which launchers may share. A thread writes, so no disk stalls the job."""

    def __init__(self, path: str, warn: Callable[[str], None]) -> None:
        self._path, self._warn = path, warn
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o666)
        if not stat.S_ISREG(os.fstat(self._file).st_mode):
            os.close(self._file)
            raise OSError(errno.EINVAL, "it is not a regular file", path)
        self._looks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._queued = self._taken = self._lost = self._unseen = 0
        self._partly_seen: set[int] = set()
        self._failure: OSError | None = None
        # For each rank, when the last event of each of its rows ends.
        self._rows: dict[int, list[int]] = {}

    def begin(self, run: str) -> None:
        """Starts writing, over any file of another run. `run` is the same on all launchers."""
        self._thread = threading.Thread(target=self._write_all, args=[run], daemon=True)
        self._thread.start()

    def add(self, look: Mapping[str, Any], unfinished: Sequence[JournalEntry]) -> None:
        self._lost += look["lost"]
        if look["header"].get("is_full"):
            self._partly_seen.add(look["header"]["rank"])
        if self._failure or self._queued - self._taken > _MAX_QUEUED:
            self._lost += len(look["entries"])
        elif entries := [*look["entries"], *unfinished]:
            self._queued += len(entries)
            self._looks.put((entries, look["wall_ns"] - look["now_ns"]))

    def note_unseen_worker(self) -> None:
        self._unseen += 1

    def close(self) -> bool:
        """Returns whether the file took all that there was to write."""
        self._looks.put(None)
        if self._thread is not None:
            self._thread.join(_CLOSE_SECONDS)
            if self._thread.is_alive():
                self._warn(f"gave up writing the timeline {self._path}")
                return False
        os.close(self._file)
        if self._failure:
            self._warn(f"the timeline {self._path} ends early: {self._failure.strerror}")
        elif self._lost:
            self._warn(f"the timeline lacks {self._lost} calls, which came too fast to record")
        if self._partly_seen:
            ranks = name_ranks(self._partly_seen)
            self._warn(f"the timeline lacks some groups of {ranks}: too many were open at once")
        if self._unseen:
            self._warn(
                f"the timeline has no calls of {self._unseen} of the workers. Either they made "
                "none, or ulimit -f is too low, or they cannot see the launcher in /proc"
            )
        return self._failure is None

    def _write_all(self, run: str) -> None:
        mark = {"ph": "M", "pid": 0, "name": "kungfu", "args": {"format": 1, "run": run}}
        head = b'{"traceEvents": [\n' + json.dumps(mark).encode()
        try:
            with self._locked():
                if os.pread(self._file, len(head), 0) != head:
                    os.ftruncate(self._file, 0)
                    os.pwrite(self._file, head + _TAIL, 0)
            while (item := self._looks.get()) is not None:
                entries, shift = item
                events = (
                    each for entry in entries for each in self._events(JournalEntry(*entry), shift)
                )
                self._append("".join(f",\n{json.dumps(event)}" for event in events).encode())
                self._taken += len(entries)
        except OSError as error:
            self._failure = error

    def _append(self, text: bytes) -> None:
        with self._locked():
            end = max(os.fstat(self._file).st_size - len(_TAIL), 0)
            # Blanks are valid after the tail, and a full disk refuses these and not the events.
            if os.pwrite(self._file, b" " * len(text), end + len(_TAIL)) < len(text):
                os.ftruncate(self._file, end + len(_TAIL))
                raise OSError(0, "there is no room for more")
            os.pwrite(self._file, text + _TAIL, end)

    def _events(self, entry: JournalEntry, shift_ns: int) -> Iterator[TraceEvent]:
        if entry.rank not in self._rows:
            name = {"name": f"rank {entry.rank}"}
            yield {"ph": "M", "pid": entry.rank, "name": "process_name", "args": name}
        # Viewers need the events of one row to be apart, and the shift differs from look to look.
        begun_ns = entry.begun_ns + shift_ns
        rows = self._rows.setdefault(entry.rank, [])
        row = next((row for row, end in enumerate(rows) if end <= begun_ns), len(rows))
        rows[row : row + 1] = [entry.ended_ns + shift_ns]
        verb, _, detail = entry.label.partition(" ")
        waited = (entry.agreed_ns - entry.begun_ns) / 1000
        yield {
            "ph": "X",
            "pid": entry.rank,
            "tid": row,
            "name": f"{verb} {entry.name}" if entry.name else verb,
            "ts": begun_ns / 1000,
            "dur": (entry.ended_ns - entry.begun_ns) / 1000,
            "args": {"detail": detail, "state": entry.state, "waited_us": waited},
        }

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with contextlib.suppress(OSError):  # Some shared file systems have no locks.
            fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_UN)
