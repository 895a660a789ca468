"""Writes a rank's journal. `journal_file.py` has the layout."""

import contextlib
import fcntl
import json
import os
import threading
import zlib
from typing import Any

from kungfu.native._library import ffi, lib
from kungfu.native._shared_memory import SharedMapping
from kungfu.native.journal_file import (
    ENTRY,
    FORMAT,
    HEADER_BYTES,
    RINGS_OFFSET,
    SHORT_RING,
    TRACK,
    TRACKS,
    JournalFile,
    create_journal,
)

_SPARE_TRACK, _SPARE_ENTRY = ffi.new("kf_journal_track *"), ffi.new("kf_journal_entry *")


def journal_text(text: str, size: int) -> Any:
    """A `kf_journal_text *` with as much of `text` as fits in `size` bytes."""
    encoded = text.replace("\0", "\\0").encode(errors="backslashreplace")
    if len(encoded) >= size:
        encoded = encoded[: size - 4].decode(errors="ignore").encode() + b"..."
    return ffi.new("kf_journal_text *", [zlib.crc32(encoded), encoded])


def journal_label(text: str) -> bytes:
    """The bytes of a call's label as a `kf_journal_text`."""
    return bytes(ffi.buffer(journal_text(text, lib.KF_LABEL_BYTES)))


class _TraceReader(JournalFile):
    """Reads the calls that end from now on, in the long rings that only this process has."""

    def __init__(self, descriptor: int, rings: dict[int, Any]) -> None:
        super().__init__(descriptor)
        self.ring, self._rings = lib.KF_TRACE_ENTRIES, rings
        self._taken = [track.ended for track in self.tracks()]

    def _read(self, index: int, start: int, count: int) -> bytes:
        return bytes(ffi.buffer(self._rings[index] + start, count * ENTRY.size))


class Journal:
    """Writes to the file that a launcher has `offered`, or else to one of its own.

    It lasts as long as the process, and a forked child must not use it.
    """

    def __init__(self, offered: str, *, is_precise: bool) -> None:
        descriptor = _open_offered(offered)
        self.file = JournalFile(create_journal(SHORT_RING) if descriptor is None else descriptor)
        self.rank = -1
        self._is_precise = is_precise or self.file.ring > SHORT_RING
        self._header: dict[str, Any] = {"format": FORMAT, "pid": os.getpid()}
        self._lock = threading.Lock()
        self._recorders: dict[int, Any] = {}  # the last of each track
        # Never freed, since another thread may be writing to one.
        self._trace_rings: dict[int, Any] = {}
        self._is_tracing = False
        try:
            os.posix_fallocate(self.file.descriptor, 0, RINGS_OFFSET)
            self._memory = SharedMapping(self.file.descriptor, self.file.ring_offset(TRACKS))
        except OSError:
            os.close(self.file.descriptor)
            raise
        self._tracks = ffi.cast("kf_journal_track *", self._memory.pointer + HEADER_BYTES)
        assert ffi.sizeof("kf_journal_track") == TRACK.size
        assert ffi.sizeof("kf_journal_entry") == ENTRY.size
        # A script may run several programs in turn, as one worker.
        for index in range(TRACKS):
            self._tracks[index].group, self._tracks[index].open = b"", 0

    def update_header(self, **fields: Any) -> None:
        with self._lock:
            self._header |= fields
            text = json.dumps(self._header).encode()
            os.pwrite(self.file.descriptor, text.ljust(HEADER_BYTES, b"\0")[:HEADER_BYTES], 0)

    def recorder(self, group: str, *, is_collective: bool) -> Any:
        """A `kf_recorder *`, or NULL if there is no room for another. Give it to `release`."""
        if not (recorder := self._take_track(group, is_collective)):
            self.update_header(is_full=True)
        return recorder

    def release(self, recorder: Any) -> None:
        """Frees a recorder's track. A call that another thread has yet to end is not recorded."""
        if recorder:
            track = recorder.track
            if self._is_tracing:
                recorder.trace = ffi.NULL
            recorder.ring_mask, recorder.ring, recorder.track = 0, _SPARE_ENTRY, _SPARE_TRACK
            track.open, track.group = 0, b""

    def start_trace(self) -> JournalFile:
        """Keeps as many calls as a timeline needs, whatever the file's size. Gives their reader.

        It takes private rings, since the shared one cannot be resized while C writes to it.
        """
        with self._lock:
            self._is_tracing = self._is_precise = True
            for index, recorder in self._recorders.items():
                if recorder.track != _SPARE_TRACK:
                    self._trace(index, recorder)
        return _TraceReader(self.file.descriptor, self._trace_rings)

    def stop_trace(self) -> None:
        """The clock stays precise, or an open call could end before it began."""
        with self._lock:
            self._is_tracing = False
            for recorder in self._recorders.values():
                recorder.trace = ffi.NULL

    def _trace(self, index: int, recorder: Any) -> None:
        if index not in self._trace_rings:
            self._trace_rings[index] = ffi.new("kf_journal_entry[]", lib.KF_TRACE_ENTRIES)
        recorder.is_precise, recorder.trace = True, self._trace_rings[index]

    def _take_track(self, group: str, is_collective: bool) -> Any:
        with self._lock:
            for index in range(TRACKS):
                track = self._tracks + index
                # A track keeps to one kind of call, so that its totals do.
                if track.group[0] == b"\0" and (
                    not track.ended or track.is_collective == is_collective
                ):
                    break
            else:
                return ffi.NULL
            offset, ring = self.file.ring_offset(index), self.file.ring
            try:
                os.posix_fallocate(self.file.descriptor, offset, ring * ENTRY.size)
            except OSError:
                return ffi.NULL
            track.begun, track.rank, track.is_collective = 0, self.rank, is_collective
            text = journal_text(group, len(track.group))
            track.group = ffi.string(text.bytes)
            entries = ffi.cast("kf_journal_entry *", self._memory.pointer + offset)
            recorder = ffi.new("kf_recorder *", [track, entries, ring - 1, self._is_precise])
            self._recorders[index] = recorder
            if self._is_tracing:
                self._trace(index, recorder)
            return recorder


def _open_offered(offered: str) -> int | None:
    """Opens "FORMAT:INODE:PATH" if it can. In a container, the path may lead to something else."""
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as on_failure:
        version, inode, path = offered.split(":", 2)
        if int(version) == FORMAT and os.stat(path).st_ino == int(inode):
            descriptor = os.open(path, os.O_RDWR)
            on_failure.callback(os.close, descriptor)
            # The worker's subprocesses inherit the offer.
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            on_failure.pop_all()
            return descriptor
    return None
