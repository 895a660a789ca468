"""Turning the byte streams of many workers into prefixed lines that never merge. No I/O."""

import re

MAX_HELD = 16 << 20

_AFTER_LONE_RETURN = re.compile(rb"(?<=\r)(?=[^\r\n])")
_UNFINISHED_CHARACTER = re.compile(
    rb"(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z"
)


class LineBuffer:
    """Holds back one stream's unfinished line, unless it is a progress bar being redrawn."""

    def __init__(self) -> None:
        self.held = bytearray()
        self._redrawing = False

    def feed(self, data: bytes) -> bytes:
        """Returns what to show now."""
        lines, newline, rest = data.rpartition(b"\n")
        ready = b""
        if newline:
            ready = bytes(self.held) + lines + newline
            self.held.clear()
            self._redrawing = False
        self.held += rest
        self._redrawing = self._redrawing or b"\r" in rest or b"\b" in rest
        if self._redrawing or len(self.held) > MAX_HELD:
            ready += self.release()
        return ready

    def release(self, *, final: bool = False) -> bytes:
        """Returns the unfinished line, up to its last whole character unless it is `final`."""
        end = len(self.held)
        if not final and (partial := _UNFINISHED_CHARACTER.search(self.held[-3:])):
            end -= len(partial.group())
        ready = bytes(self.held[:end])
        del self.held[:end]
        return ready


class LinePrefixer:
    """Prefixes the lines of one destination, and ends an unfinished one before another begins."""

    def __init__(self) -> None:
        self._unfinished: object | None = None
        self._interrupted: set[object] = set()
        self._at_margin = False

    def render(self, source: object, prefix: bytes, text: bytes) -> bytes:
        if source in self._interrupted and text:
            self._interrupted.remove(source)
            text = re.sub(rb"\A\r?\n", b"", text)  # The line was already ended for it.
        if not text:
            return b""
        lead = b""
        if self._unfinished is not None and self._unfinished is not source:
            self._interrupted.add(self._unfinished)
            lead = b"\n"
        # Text that opens with a carriage return gets its prefix after that.
        if self._unfinished is not source:
            lead += prefix if text.startswith(b"\r\n") or not text.startswith(b"\r") else b""
        elif self._at_margin and not text.startswith((b"\r", b"\n")):
            lead += prefix
        self._unfinished = None if text.endswith(b"\n") else source
        self._at_margin = text.endswith(b"\r")
        if b"\r" in text:
            text = prefix.join(_AFTER_LONE_RETURN.split(text))
        return lead + text[:-1].replace(b"\n", b"\n" + prefix) + text[-1:]

    def finish(self, source: object) -> bytes:
        self._interrupted.discard(source)
        if self._unfinished is not source:
            return b""
        self._unfinished = None
        return b"\n"
