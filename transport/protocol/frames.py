"""The frames of a message connection, free of I/O.

A frame is a fixed header, a name and a payload. Only MESSAGE and OFFER have a name, and only
MESSAGE and DATA have a payload. The parser never allocates on a header's word: it asks its
listener where a payload goes, and lets all but the first few kilobytes be read straight there.
"""

import enum
import struct
from collections.abc import Callable
from typing import Final

from kungfu.transport.errors import ProtocolError
from kungfu.transport.protocol._mailbox import Message

__all__ = [
    "CHUNK",
    "CREDIT_WINDOW",
    "DATA",
    "LARGEST_EAGER_MESSAGE",
    "MESSAGE",
    "MOST_WAITING_SENDS",
    "OFFER",
    "WITHDRAW",
    "FrameParser",
    "credit_cost",
    "encode",
]

LONGEST_NAME = 1024
LARGEST_CONTROL_MESSAGE = 1 << 20
# Above this, the round trip of an offer costs little beside the copying.
LARGEST_EAGER_MESSAGE = 256 << 10
# A large message goes in chunks, so that others can pass it and its sender can give up.
CHUNK = 1 << 20
# Up to this size, copying a payload behind its header is cheaper than a second write.
LARGEST_JOINED_PAYLOAD = 32 << 10
CREDIT_WINDOW = 4 << 20
MOST_WAITING_SENDS = 16384


class Kind(enum.IntEnum):
    """A class of traffic. Each has its own connection, so bulk data never delays control."""

    CONTROL = 0
    COLLECTIVE = 1
    PEER_TO_PEER = 2


# Plain integers, because looking up an enum's member takes as long as parsing a header.
MESSAGE: Final = 1
OFFER: Final = 2
ASK: Final = 3
DATA: Final = 4
WITHDRAW: Final = 5
CREDIT: Final = 6
PING: Final = 7
PONG: Final = 8
GOODBYE: Final = 9

_HEADER = struct.Struct("!BHQQ")  # type, length of the name, ticket, size
_STAGING = 16 << 10


def encode(frame: int, ticket: int = 0, size: int = 0, name: bytes = b"") -> bytes:
    """A frame's header and name: all but its payload."""
    return _HEADER.pack(frame, len(name), ticket, size) + name


def credit_cost(name: bytes, size: int) -> int:
    """What an unclaimed message takes of its receiver's memory, bookkeeping included."""
    return size + len(name) + 512


class FrameParser:
    """Splits a stream into frames. Write bytes to `space()`, then pass their count to `fill()`."""

    def __init__(self, on_frame: Callable[[int, int, int, bytes], Message | None]) -> None:
        """`on_frame(type, ticket, size, name)` returns the message whose payload follows."""
        self._on_frame = on_frame
        self._staging = memoryview(bytearray(_STAGING))
        self._staged = 0
        self._sink: Message | None = None
        self._missing = 0

    def space(self) -> memoryview:
        if self._sink is not None:
            return self._sink.space()[: self._missing]
        return self._staging[self._staged :]

    def fill(self, count: int) -> None:
        if self._sink is not None:
            self._fill_sink(self._sink, count)
            return
        staging, start, end = self._staging, 0, self._staged + count
        while end - start >= _HEADER.size:
            frame, name_length, ticket, size = _HEADER.unpack_from(staging, start)
            if not MESSAGE <= frame <= GOODBYE or name_length > LONGEST_NAME:
                raise ProtocolError(f"a frame of type {frame} with a name of {name_length} bytes")
            name_start = start + _HEADER.size
            if name_start + name_length > end:
                break
            start = name_start + name_length
            sink = self._on_frame(frame, ticket, size, bytes(staging[name_start:start]))
            if sink is not None:
                here = min(size, end - start)
                sink.space()[:here] = staging[start : start + here]
                start += here
                self._missing = size
                self._fill_sink(sink, here)
        self._staged = end - start
        if self._staged:
            staging[: self._staged] = staging[start:end]

    def _fill_sink(self, sink: Message, count: int) -> None:
        self._missing -= count
        self._sink = sink if self._missing else None
        sink.fill(count)
