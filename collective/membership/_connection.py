"""Small msgpack messages on a resumable lane, in order, with no task of its own."""

import array
import asyncio
import errno
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

import msgpack

from kungfu.native import ffi, lib
from kungfu.transport import Lane

_READ_BYTES = 8192
# With one message. The kernel passes at most 253.
MOST_DESCRIPTORS = 200
_DESCRIPTOR_BYTES = socket.CMSG_SPACE(MOST_DESCRIPTORS * array.array("i").itemsize)


class ControlConnection:
    """A connection to one neighbour. It ends if `on_message` says that a message is garbled."""

    def __init__(
        self, lane: Lane, on_message: Callable[[Any], bool], on_end: Callable[[str], None]
    ) -> None:
        self._lane, self._stream = lane, lane.stream
        self.round_trip = lane.stream.round_trip
        self._on_message, self._on_end = on_message, on_end
        self._loop = asyncio.get_running_loop()
        self._unpacker = msgpack.Unpacker(read_size=4096, max_buffer_size=16 << 20)
        self._unsent = bytearray()
        self.descriptors: list[int] = []  # that have come, and that nobody has taken
        self._flushed = asyncio.Event()
        self._flushed.set()
        self._is_open = True
        self._loop.call_soon(self._pump)

    def send(self, packed: bytes) -> None:
        # Deferred, so that the many notices of a job's end share system calls.
        if self._is_open and not self._unsent:
            self._flushed.clear()
            self._loop.call_soon(self._pump)
        self._unsent += packed

    def send_with(self, packed: bytes, descriptors: Sequence[int]) -> None:
        """Passes descriptors now, which arrive no later than the message, or raises OSError."""
        if not self._lane.is_local:
            raise OSError(f"{self._lane.peer} has no Unix socket that we can reach")
        data = bytes(self._unsent) + packed
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)
        count = self._lane.socket.sendmsg([data], [rights], socket.MSG_NOSIGNAL)
        self._lane.link.sent += count
        self._unsent.clear()
        if rest := data[count:]:
            self.send(rest)

    async def finish(self, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                await self._flushed.wait()
        except TimeoutError:
            timeout = 0
        finally:
            self._stop()
            while self.descriptors:
                os.close(self.descriptors.pop())
        await self._lane.finish(timeout)

    def _pump(self) -> None:
        # Until nothing moves, because uvloop reports a reset socket only once.
        while self._is_open and not self._stream.resources.abandoned:
            self._write()
            if self._read():
                continue
            if events := lib.kf_link_prepare_wait(self._lane.link, True, bool(self._unsent)):
                return self._stream.watch(events, self._pump)

    def _write(self) -> None:
        if data := bytes(self._unsent):
            count = lib.kf_link_send(self._lane.link, data, len(data))
            # The reader reports a failure, after any goodbye that came first.
            del self._unsent[: count if count >= 0 else None]
        if not self._unsent:
            self._flushed.set()

    def _read(self) -> bool:
        """Returns whether to go on."""
        block = bytearray(_READ_BYTES)
        if self._lane.is_local:
            count = self._receive_with_descriptors(block)
        else:
            count = lib.kf_link_receive(self._lane.link, ffi.from_buffer(block), _READ_BYTES)
        if -count in (errno.EPIPE, errno.ECONNRESET) and not self._stream.failure:
            self._end("it closed its connection with no goodbye, as in a crash or kill")
        elif count < 0:
            self._end(f"its link failed ({self._stream.failure or os.strerror(-count)})")
        elif count:
            try:
                self._unpacker.feed(block[:count])
                messages = list(self._unpacker)
            except (TypeError, ValueError, msgpack.UnpackException) as error:
                self._end(f"its link failed ({error})")
            else:
                if not all(map(self._on_message, messages)):
                    self._end("it sent a garbled message")
        return bool(count)

    def _receive_with_descriptors(self, block: bytearray) -> int:
        """Returns what `kf_link_receive` would."""
        try:
            count, extras, _, _ = self._lane.socket.recvmsg_into(
                [block], _DESCRIPTOR_BYTES, socket.MSG_CMSG_CLOEXEC
            )
        except BlockingIOError:
            return 0
        except OSError as error:
            return -(error.errno or errno.EIO)
        for _, kind, numbers in extras:
            if kind == socket.SCM_RIGHTS:
                self.descriptors += array.array("i", numbers)
        self._lane.link.received += count
        return count or -errno.EPIPE

    def _end(self, reason: str) -> None:
        self._stop()
        self._on_end(reason)

    def _stop(self) -> None:
        if self._is_open:
            self._is_open = False
            self._stream.watch(0)
            self._flushed.set()
