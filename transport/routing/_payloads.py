"""The payload of a call or a reply: nothing, bytes, an array, or a list of the last two.

Each of those is a *part*. A small one travels inside the envelope. Any other is a message of its
own, sent from where it lies just before the envelope, so that it is there when that is read.

In the envelope, a payload is a *body*: nil, bytes, or `[is_list, parts]`. A part is
`[bytes, key, array]`, with either its bytes or its message's key, and nil for the other. `array` is
nil or `[dtype, itemsize, shape, is_tensor]`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any

from kungfu.native import TYPE_CODES, Transfer, lib, post_transfer
from kungfu.transport.arguments import readable_bytes
from kungfu.transport.routing._peer_table import PeerTable
from kungfu.transport.routing._peers import Peer
from kungfu.transport.routing._waiting import wait_for_transfer

# No name is spelled so in UTF-8. A part's key has its number after this, as a big-endian u64.
ENVELOPE_KEY = b"\xff"
# Up to this size a copy is cheaper than a second message.
_LARGEST_INLINE = 16 << 10
_MOST_INLINE = 128 << 10
_MOST_PARTS = 65536
# Dropping such a receive discards its message.
_RECEIVE = (
    lib.KF_PEER_TO_PEER | lib.KF_RECEIVES | lib.KF_UNATTENDED | lib.KF_ASKS_BUFFER
) | lib.KF_DISPOSABLE
_WHAT_FITS = "A payload is bytes, an array, a tensor, a list of those, or None. Serialise others."


@dataclass(slots=True)
class Outgoing:
    body: Any
    messages: dict[bytes, Any]  # by key
    size: int


def pack_payload(payload: Any, numbers: Iterator[int]) -> Outgoing:
    if payload is None:
        return Outgoing(None, {}, 0)
    if type(payload) is bytes and len(payload) <= _LARGEST_INLINE:
        return Outgoing(payload, {}, len(payload))
    is_list = isinstance(payload, list | tuple)
    if is_list and len(payload) > _MOST_PARTS:
        raise ValueError(f"a list may have {_MOST_PARTS} parts, not {len(payload)}. Pass an array.")
    parts: list[tuple[memoryview | None, bytes | None, Any]] = []
    messages, size, room = {}, 0, _MOST_INLINE
    for part in payload if is_list else [payload]:
        data, array = _read_part(part)
        size += len(data)
        if len(data) <= min(_LARGEST_INLINE, room):
            room -= len(data)
            parts.append((data, None, array))
        else:
            messages[key := ENVELOPE_KEY + next(numbers).to_bytes(8)] = data
            parts.append((None, key, array))
    return Outgoing((is_list, parts), messages, size)


def _read_part(part: Any) -> tuple[memoryview, tuple[Any, ...] | None]:
    if isinstance(part, bytes | bytearray | memoryview):
        return readable_bytes(part), None
    if part is None or isinstance(part, str | dict | set):
        raise TypeError(f"cannot send a {type(part).__name__}. {_WHAT_FITS}")
    from kungfu.transport.arrays import read_array  # NumPy is slow to import.

    view = read_array(part)
    return view.host_bytes().data, (*view.dtype[:2], view.shape, view.is_tensor)


class Incoming:
    """A payload with parts. It claims their messages, and discards them when it is dropped."""

    def __init__(self, peer: Peer, body: Any) -> None:
        self._peer = peer
        self._is_list, self._parts = body
        self.receives: dict[bytes, Transfer] = {
            key: post_transfer(peer.handle, _RECEIVE, key, None, b"")
            for _, key, _ in self._parts
            if key is not None
        }

    def unpack(self) -> Any:
        """Returns the payload, if it has no `receives`."""
        values = [self._place(*part) for part in self._parts]
        return values if self._is_list else values[0]

    async def receive(self, peers: PeerTable, name: str, deadline: float) -> Any:
        try:
            values = [self._place(*part) for part in self._parts]
            for index, (_, key, array) in enumerate(self._parts):
                if key is not None:
                    transfer, seconds = self.receives[key], max(deadline - monotonic(), 0)
                    await wait_for_transfer(peers, transfer, _RECEIVE, self._peer, name, seconds)
                    data = transfer.take()
                    values[index] = data if array is None else values[index]
        finally:
            # One whose message was withdrawn would wait on, and be kept alive.
            while self.receives:
                peers.mailbox.unwatch(self.receives.popitem()[1])
        return values if self._is_list else values[0]

    def _place(self, data: bytes | None, key: bytes | None, array: Any) -> Any:
        """Makes a part's memory, and fills it or has it filled."""
        arrival = key and self.receives[key].arrival()
        if array is None:
            if key and arrival:
                self.receives[key].supply(arrival[0], arrival[2])
            return data
        from kungfu.transport.arrays import DataType, new_host_array

        name, itemsize, shape, is_tensor = array
        dtype = DataType(name, itemsize, TYPE_CODES.get(name))
        view = new_host_array(dtype, tuple(shape), prefer_tensor=is_tensor)
        if data is not None:
            view.bytes().data[:] = data
        elif key and arrival and not self.receives[key].supply(arrival[0], view.bytes()):
            raise ValueError(f"{self._peer.address} sent {arrival[2]} bytes as {view}")
        return view.result()
