"""Moves bytes between a stream and the I/O-free inbox and outbox."""

import asyncio
import contextlib
import errno
import os
from collections.abc import Callable

from kungfu.native import ffi, lib
from kungfu.transport.connections._link import Stream
from kungfu.transport.errors import TransportError
from kungfu.transport.protocol import Inbox, Outbox
from kungfu.transport.protocol.frames import FrameParser

# After this much, the rest of the loop gets its turn.
_BYTES_PER_TURN = 4 << 20
_READS_PER_TURN = 32
_PEER_HAS_CLOSED = (errno.EPIPE, errno.ECONNRESET)


class MessageChannel:
    """One connection that carries frames. It reads and writes whenever the loop lets it."""

    # An attribute, so that a test can make a write fail.
    send_on_link = lib.kf_link_send

    def __init__(
        self,
        stream: Stream,
        inbox: Inbox,
        outbox: Outbox,
        on_end: Callable[["MessageChannel", str | None], None],
    ) -> None:
        """Starts reading. At the end, `on_end` gets what went wrong, or None after a goodbye."""
        self.stream, self.outbox = stream, outbox
        self._inbox, self._on_end = inbox, on_end
        self._parser = FrameParser(inbox.on_frame)
        self._reading = self._ended = False
        self._write_error = 0
        self._next_turn: asyncio.Handle | None = None
        self._flushed = asyncio.Event()
        outbox.on_pending = self._flush
        self._take_another_turn()

    def pump(self) -> None:
        # A forked child may run the loop that it inherited, and it lacks the rings' memory.
        if self._ended or self.stream.resources.abandoned:
            return
        if self._next_turn is not None:
            self._next_turn.cancel()
            self._next_turn = None
        self._reading = True
        try:
            drained = self._read()
        except (OSError, TransportError) as error:
            self._end(self._describe(error))
            return
        finally:
            self._reading = False
        if self._inbox.heard_goodbye:
            self._end(None)
            return
        blocked = self._write()
        if drained and self._next_turn is None:
            self._sleep(to_send=blocked)
        else:
            self._take_another_turn()

    def cut(self) -> None:
        """Takes what is still in the socket, then ends."""
        for _ in range(16):
            self.pump()
            if self._next_turn is None:
                break
        self._end("the connection was cut")

    async def leave(self, timeout: float) -> None:
        loop = self.stream.resources.loop
        deadline = loop.time() + timeout
        self.outbox.leave()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._flushed.wait()
        self.stop()
        await self.stream.finish(deadline - loop.time())

    def stop(self) -> None:
        """Lets go of the stream, and leaves it open."""
        self._ended = True
        self.outbox.on_pending = lambda: None
        self.stream.watch(0)
        if self._next_turn is not None:
            self._next_turn.cancel()
            self._next_turn = None
        self._flushed.set()
        self._inbox.end()

    def _flush(self) -> None:
        """Writes what is pending. It reads nothing, so it is safe in the middle of matching."""
        if self._reading:
            return
        is_full = self._write()
        # A resumable link may have taken in our input, on its way to an acknowledgement.
        if (is_full or not self.stream.is_local) and self._next_turn is None:
            self._sleep(to_send=is_full)

    def _read(self) -> bool:
        """Reads one turn's worth. Returns whether nothing is left."""
        link, parser, budget = self.stream.link, self._parser, _BYTES_PER_TURN
        for _ in range(_READS_PER_TURN):
            space = parser.space()
            count = lib.kf_link_receive(link, ffi.from_buffer(space), len(space))
            if count < 0:
                raise OSError(-count, os.strerror(-count))
            if count == 0:
                return True
            parser.fill(count)
            budget -= count
            if budget <= 0:
                break
        return False

    def _write(self) -> bool:
        """Writes one turn's worth. Returns whether the stream is full."""
        link, outbox, budget = self.stream.link, self.outbox, _BYTES_PER_TURN
        while not self._write_error and (piece := outbox.pending()) is not None:
            if budget <= 0:
                self._take_another_turn()
                return False
            count = self.send_on_link(link, ffi.from_buffer(piece), len(piece))
            if count == 0:
                return True
            if count < 0:
                self._stop_writing(-count)
                return False
            outbox.advance(count)
            budget -= count
        if outbox.said_goodbye:
            self._flushed.set()
        return False

    def _stop_writing(self, code: int) -> None:
        """Notes a failed write. Reading takes what the peer has sent, then ends the connection."""
        self._write_error = code
        if code not in _PEER_HAS_CLOSED:
            # After ENOBUFS or EFAULT the socket lives on, and neither end would ever read its end.
            self.stream.fail(code)
        self._take_another_turn()

    def _sleep(self, *, to_send: bool) -> None:
        if events := lib.kf_link_prepare_wait(self.stream.link, True, to_send):
            self.stream.watch(events, self.pump)
        else:
            self._take_another_turn()

    def _take_another_turn(self) -> None:
        if self._next_turn is None:
            self._next_turn = self.stream.resources.loop.call_soon(self.pump)

    def _describe(self, error: Exception) -> str | None:
        if self._inbox.heard_goodbye:
            return None
        if not isinstance(error, OSError):
            return f"its connection had to be dropped: {error}"
        if self.stream.failure is not None:
            return f"the link to it failed ({self.stream.failure})"
        # The kernel reports a failure once, to whichever operation comes first.
        written = self._write_error and OSError(self._write_error, os.strerror(self._write_error))
        for failure in (written, error):
            if failure and failure.errno not in _PEER_HAS_CLOSED:
                return f"the link to it failed ({failure.strerror})"
        return "its connection ended without a goodbye, as when a process is killed"

    def _end(self, fault: str | None) -> None:
        if not self._ended:
            self.stop()
            self.stream.close()
            self._on_end(self, fault)
