"""Copies the ranks' output to `sys.stdout` and `sys.stderr`, which in a notebook are no files."""

import codecs
import os
import select
import sys
import time
from contextlib import ExitStack

# As much as a pipe can hold, so that one read empties it.
_READ_BYTES = 1 << 20
# How long a part of a line waits for its rest, so that ranks' lines do not mix.
_PARTIAL_SECONDS = 0.5


class _Stream:
    def __init__(self, name: str) -> None:
        self._name, self._decoder = name, codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._partial, self._deadline = "", 0.0

    def add(self, data: bytes) -> None:
        text = self._partial + self._decoder.decode(data)
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        if end or not self._partial:
            self._deadline = time.monotonic() + _PARTIAL_SECONDS
        elif time.monotonic() > self._deadline:
            end = len(text)
        self._partial = text[end:]
        self._write(text[:end])

    def close(self) -> None:
        self._write(self._partial + self._decoder.decode(b"", final=True))

    def _write(self, text: str) -> None:
        if text:
            print(text, end="", file=getattr(sys, self._name), flush=True)


class OutputRelay(ExitStack):
    """Pipes that last until the `with` block ends."""

    def __init__(self) -> None:
        super().__init__()
        self._streams: dict[int, _Stream] = {}
        self._poll = select.poll()

    def open_pipe(self, name: str) -> int:
        """A descriptor whose output goes to the stream `name` of `sys`. The caller closes it."""
        reader, writer = os.pipe()
        self._streams[reader] = stream = _Stream(name)
        self._poll.register(reader, select.POLLIN)
        self.callback(os.close, reader)
        self.callback(stream.close)
        return writer

    def copy(self, seconds: float) -> None:
        """Copies what there is, after waiting at most `seconds` for some."""
        ready = dict(self._poll.poll(1000 * seconds))
        for reader, stream in self._streams.items():
            data = os.read(reader, _READ_BYTES) if reader in ready else b""
            if reader in ready and not data:
                self._poll.unregister(reader)
            stream.add(data)
