"""Arrays over the router's messages. A channel is the FIFO of one (rank, name).

- A small array is one message: a header, then its bytes.
- A large array is a header, then a message of its bytes, which lands straight in its target.
- The router delivers a message whole or not at all. So an interrupted sender may leave a header
  with no bytes, and it cannot tell. It begins its next array with an empty message, which voids a
  header that is still waiting, and is otherwise ignored.
- The receiver holds on to a header until its array has been handed over.

Callers take turns: one sender and one receiver use a channel at a time.
"""

from dataclasses import dataclass
from typing import Any

import msgpack

from kungfu.collective.arrays import DataType
from kungfu.collective.p2p._buffers import Bytes, MessageSpec, SendBuffer
from kungfu.collective.p2p._group_router import GroupRouter
from kungfu.native import TYPE_CODES, KungFuError

Channel = tuple[int, str]

# Up to here, copying the bytes behind the header costs less than a second message.
_LARGEST_INLINE = 64 << 10
_LENGTH_BYTES = 4


@dataclass(slots=True)
class IncomingArray:
    """An array whose header has arrived."""

    spec: MessageSpec
    note: Any
    data: bytes | memoryview | None  # None while the router has it.


class Channels:
    """Frames arrays as messages, and holds each channel's oldest header."""

    def __init__(self, router: GroupRouter) -> None:
        self.router = router
        self._interrupted: set[Channel] = set()
        self.held: dict[Channel, IncomingArray] = {}

    async def send(self, channel: Channel, source: SendBuffer, note: Any = None) -> None:
        """Sends a loaded array. `note` is anything that msgpack takes."""
        if channel in self._interrupted:
            await self.router.send(*channel, b"")
            self._interrupted.remove(channel)
        dtype, shape, is_tensor = source.spec
        fields = msgpack.packb((dtype.name, dtype.itemsize, shape, is_tensor, note))
        header = len(fields).to_bytes(_LENGTH_BYTES) + fields
        if source.data.size <= _LARGEST_INLINE:
            await self.router.send(*channel, header + source.data.data)
            return
        self._interrupted.add(channel)
        await self.router.send(*channel, header)
        await self.router.send(*channel, source.data)
        self._interrupted.remove(channel)

    async def peek(self, channel: Channel) -> IncomingArray:
        """The oldest header, which stays until `drop`, or until it proves void."""
        while channel not in self.held:
            if message := await self.router.recv(*channel):
                self.held[channel] = parse_array(message, channel[0])
        return self.held[channel]

    async def read(self, channel: Channel, into: Bytes | None) -> bool:
        """Fills `into` with the array last peeked at. False if that was void.

        With None it takes the bytes into memory of the channel's own, so that the sender may go on.
        """
        incoming = self.held[channel]
        if incoming.data is not None:
            if into is not None:
                into.data[:] = incoming.data
            return True
        message = await self.router.recv(*channel, into)
        if len(message) == (expected := incoming.spec.nbytes):
            incoming.data = message if into is None else None
            return True
        self.drop(channel)
        if message:
            raise KungFuError(f"rank {channel[0]} sent {len(message)} of {expected} bytes")
        return False

    def drop(self, channel: Channel) -> None:
        del self.held[channel]

    def keep(self, channel: Channel, data: bytes) -> None:
        """Puts back what `read` took, for the next receiver. Call this or `drop` after a `read`."""
        self.held[channel].data = data


def parse_array(message: bytes | memoryview, rank: int) -> IncomingArray:
    """Reads the first message of an array, or raises if it is garbled."""
    view = memoryview(message)
    end = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES])
    try:
        name, itemsize, shape, is_tensor, note = msgpack.unpackb(
            view[_LENGTH_BYTES:end], use_list=False
        )
        sizes_are_whole = all(type(size) is int and size >= 0 for size in (itemsize, *shape))
        if not (type(name) is str and type(shape) is tuple and sizes_are_whole):
            raise ValueError("its header does not describe an array")
        spec = MessageSpec(DataType(name, itemsize, TYPE_CODES.get(name)), shape, is_tensor)
        nbytes = spec.nbytes
        inline = nbytes <= _LARGEST_INLINE
        if len(view) - end != (nbytes if inline else 0):
            raise ValueError("its length does not match its header")
    except (TypeError, ValueError) as error:
        raise KungFuError(f"rank {rank} sent a message that is not an array") from error
    return IncomingArray(spec, note, view[end:] if inline else None)
