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
            recorder.ring_mask, recorder.ring, recorder.track = 0, _SPARE_ENTRY, _SPARE_TRACK
            track.open, track.group = 0, b""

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
            return ffi.new("kf_recorder *", [track, entries, ring - 1, self._is_precise])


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
