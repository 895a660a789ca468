"""Small msgpack messages on a control lane, in order, with no task of its own."""

import asyncio
import select
from collections.abc import Callable
from typing import Any

import msgpack

from kungfu.transport import Lane


def is_stale(lane: Lane) -> bool:
    """Whether the peer has hung up already, as after an earlier attempt to join that timed out."""
    poll = select.poll()
    poll.register(lane.socket, select.POLLRDHUP)
    return bool(poll.poll(0))


class ControlConnection:
    """A connection to one neighbour. It ends if `on_message` says that a message is garbled."""

    def __init__(
        self, lane: Lane, on_message: Callable[[Any], bool], on_end: Callable[[str], None]
    ) -> None:
        self._lane, self._fd = lane, lane.socket.fileno()
        self._on_message, self._on_end = on_message, on_end
        self._loop = asyncio.get_running_loop()
        self._unpacker = msgpack.Unpacker(read_size=4096, max_buffer_size=16 << 20)
        self._unsent = bytearray()
        self._flushed = asyncio.Event()
        self._flushed.set()
        self._is_open = True
        self._loop.add_reader(self._fd, self._read)

    def send(self, packed: bytes) -> None:
        # Deferred, so that the many notices of a job's end share system calls.
        if self._is_open and not self._unsent:
            self._flushed.clear()
            self._loop.call_soon(self._write)
        self._unsent += packed

    async def finish(self, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                await self._flushed.wait()
        except TimeoutError:
            timeout = 0
        finally:
            self._stop()
        await self._lane.finish(timeout)

    def _write(self) -> None:
        if not self._is_open:
            return
        try:
            del self._unsent[: self._lane.socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            # The reader reports it, after any goodbye that came first.
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._fd, self._write)
        else:
            self._loop.remove_writer(self._fd)
            self._flushed.set()

    def _read(self) -> None:
        # To the end, because uvloop reports a reset socket only once.
        while self._is_open:
            try:
                data = self._lane.socket.recv(65536)
                self._unpacker.feed(data)
                messages = list(self._unpacker)
            except BlockingIOError:
                return
            except ConnectionResetError:
                data = b""
            except (OSError, TypeError, ValueError, msgpack.UnpackException) as error:
                return self._end(f"its link failed ({error})")
            if not data:
                return self._end("it closed its connection with no goodbye, as in a crash or kill")
            if not all(map(self._on_message, messages)):
                return self._end("it sent a garbled message")

    def _end(self, reason: str) -> None:
        self._stop()
        self._on_end(reason)

    def _stop(self) -> None:
        if self._is_open:
            self._is_open = False
            self._loop.remove_reader(self._fd)
            self._loop.remove_writer(self._fd)
            self._flushed.set()
