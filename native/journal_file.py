"""The layout of a rank's journal, and how another process reads it.

    header, as JSON | TRACKS tracks | a ring of entries for each track

A *track* holds the counters of one group's calls. `include/journal.h` has the structs.

The launcher sends this module to each host as source. It must therefore run on Python 3.8, and
import only the standard library and `system_calls`, which is sent too.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import struct
import time
import zlib
from typing import Any, NamedTuple

from kungfu.native.system_calls import memfd_create

__all__ = [
    "ENTRY",
    "FORMAT",
    "HEADER_BYTES",
    "JOURNAL_NAME",
    "JOURNAL_VARIABLE",
    "LONG_RING",
    "RINGS_OFFSET",
    "SHORT_RING",
    "TRACK",
    "TRACKS",
    "JournalEntry",
    "JournalFile",
    "create_journal",
]

FORMAT = 2
JOURNAL_NAME = "kungfu-journal"
JOURNAL_VARIABLE = "KUNGFU_JOURNAL"
HEADER_BYTES = 4096
TRACKS = 64
ENTRY = struct.Struct("=4Q2i64s96s")
TRACK = struct.Struct(f"=6Q2i72s{ENTRY.size}s")
RINGS_OFFSET = HEADER_BYTES + TRACKS * TRACK.size
# A short ring stays in the cache. A long one holds all that happens between two reads.
SHORT_RING, LONG_RING = 64, 16384
# As `enum kf_state`.
STATES = ("done", "mismatched", "failed", "unfinished")
# As in `src/shm/journal.c`.
_MULTIPLIER = 0x2545F491


class JournalEntry(NamedTuple):
    begun_ns: int
    agreed_ns: int
    ended_ns: int
    rank: int
    state: str
    label: str
    name: str


class JournalTrack(NamedTuple):
    ended: int
    begun: int
    open: int
    busy_ns: int
    waited_ns: int
    bytes: int
    is_collective: bool
    group: str
    oldest: JournalEntry | None


def create_journal(ring: int) -> int:
    """Returns the descriptor of an empty journal. Only the pages that get written take memory."""
    descriptor = memfd_create(JOURNAL_NAME)
    try:
        os.ftruncate(descriptor, RINGS_OFFSET + TRACKS * ring * ENTRY.size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")


def _entry(fields: tuple[Any, ...], number: int | None) -> JournalEntry | None:
    """Decodes ended call `number`, or an open call for None. Gives None if the checksum fails."""
    checksum, begun, agreed, ended, rank, state, label, name = fields
    label_crc, name_crc = (zlib.crc32(text.partition(b"\0")[0]) for text in (label, name))
    ending = () if number is None else (agreed, ended, rank % 2**32, state, number)
    expected = label_crc | name_crc << 32
    for word in (begun, *ending):
        expected = (expected * _MULTIPLIER + word) % 2**64
    if checksum != expected:
        return None
    return JournalEntry(begun, agreed, ended, rank, STATES[state % 4], _text(label), _text(name))


class JournalFile:
    """Reads a journal. It never waits, so it may miss a call that is just beginning or ending."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.ring = (os.fstat(descriptor).st_size - RINGS_OFFSET) // (TRACKS * ENTRY.size)
        if self.ring < 1:
            raise OSError(errno.EINVAL, "the file is too short to be a journal")
        self._taken = [0] * TRACKS

    def ring_offset(self, index: int) -> int:
        return RINGS_OFFSET + index * self.ring * ENTRY.size

    def header(self) -> dict[str, Any]:
        """What the rank says of itself. Empty until it starts to join."""
        for _ in range(3):  # It may be half rewritten.
            with contextlib.suppress(ValueError, RecursionError):
                header = json.loads(_text(os.pread(self.descriptor, HEADER_BYTES, 0)) or "{}")
                return header if isinstance(header, dict) and header.get("format") == FORMAT else {}
        return {}

    def tracks(self) -> list[JournalTrack]:
        """Every track. One that is not in use has the group ""."""
        found = []
        for row in TRACK.iter_unpack(os.pread(self.descriptor, TRACKS * TRACK.size, HEADER_BYTES)):
            ended, begun, count, busy, waited, size, rank, is_collective, group, raw = row
            oldest = _entry(ENTRY.unpack(raw), None) if count else None
            if oldest is not None:
                now = time.monotonic_ns()
                oldest = oldest._replace(agreed_ns=now, ended_ns=now, rank=rank, state="unfinished")
            totals = ended, begun, count, busy, waited, size
            found.append(JournalTrack(*totals, bool(is_collective), _text(group), oldest))
        return found

    def take_entries(self) -> tuple[list[JournalEntry], int]:
        """The calls that have ended since the last time, and how many more were overwritten."""
        entries: list[JournalEntry] = []
        lost = 0
        for index, track in enumerate(self.tracks()):
            if track.ended <= self._taken[index]:
                continue
            first = max(self._taken[index], track.ended - self.ring)
            start, count = first % self.ring, track.ended - first
            unwrapped = min(count, self.ring - start)
            data = self._read(index, start, unwrapped) + self._read(index, 0, count - unwrapped)
            numbers = range(first, track.ended)
            whole = list(filter(None, map(_entry, ENTRY.iter_unpack(data), numbers)))
            entries += whole
            lost += track.ended - self._taken[index] - len(whole)
            self._taken[index] = track.ended
        return sorted(entries, key=lambda entry: entry.ended_ns), lost

    def read_updates(self) -> dict[str, Any]:
        """The header, open calls and newly ended calls, in a form that JSON can carry."""
        header, (entries, lost) = self.header(), self.take_entries()
        return {
            "header": header,
            "is_stopped": _is_stopped(header.get("pid")),
            "groups": [
                [track.group, track.is_collective, track.begun, track.open, track.oldest]
                for track in self.tracks()
                if track.group
            ],
            "entries": entries,
            "lost": lost,
            "now_ns": time.monotonic_ns(),
            "wall_ns": time.time_ns(),
        }

    def _read(self, index: int, start: int, count: int) -> bytes:
        offset = self.ring_offset(index) + start * ENTRY.size
        return os.pread(self.descriptor, count * ENTRY.size, offset)


def _is_stopped(pid: int | None) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] in (b"T", b"t")
    except (OSError, IndexError, ValueError):
        return False
