"""Messages between the launcher and an agent: a JSON object, then optional raw bytes."""

from __future__ import annotations

import json
import os
import struct
from typing import Any

# What an agent writes first. Anything before it is printed by a shell's start-up files.
GREETING = b"\0kungfu-agent\0"

_LENGTHS = struct.Struct("<II")
_OPENING = b'{"kind": "'


def to_wire(text: str) -> str:
    """An argument or path as the Latin-1 reading of its bytes, so that no locale changes it."""
    return text if text.isascii() else os.fsencode(text).decode("latin-1")


def from_wire(text: str) -> str:
    return os.fsdecode(text.encode("latin-1"))


def encode(kind: str, data: bytes = b"", **fields: Any) -> bytes:
    header = json.dumps({"kind": kind, **fields}).encode()
    return _LENGTHS.pack(len(header), len(data)) + header + data


class FrameDecoder:
    """Splits a byte stream into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[dict[str, Any]]:
        """Returns the messages that `data` completes, each with its raw bytes under "data".

        Raises `ValueError` at anything else, without waiting for the lengths that it seems to give.
        """
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTHS.size:
            if not _OPENING.startswith(self._buffer[_LENGTHS.size : _LENGTHS.size + len(_OPENING)]):
                raise ValueError(f"{bytes(self._buffer[:60])!r} is no message")
            header_size, data_size = _LENGTHS.unpack_from(self._buffer)
            middle = _LENGTHS.size + header_size
            if len(self._buffer) < middle + data_size:
                break
            try:
                message = json.loads(self._buffer[_LENGTHS.size : middle].decode())
            except RecursionError:
                raise ValueError("a message is nested too deeply") from None
            message["data"] = bytes(self._buffer[middle : middle + data_size])
            del self._buffer[: middle + data_size]
            messages.append(message)
        return messages
