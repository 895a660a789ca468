"""A connection that the router has lent to its mailbox, which moves the frames in C."""

import asyncio
import contextlib
import errno
import os
from collections.abc import Callable
from typing import Any

from kungfu.native import ffi, lib
from kungfu.transport.connections._link import Stream

# For a connection that ends before it has become a channel.
GOODBYE_FRAME = (9).to_bytes(24, "little")
_PEER_HAS_CLOSED = (errno.EPIPE, errno.ECONNRESET)


class MessageChannel:
    """The loop's side of a `kf_channel`: it wakes it, and closes the stream when it ends."""

    def __init__(
        self,
        stream: Stream,
        peer: Any,
        kind: int,
        on_end: Callable[["MessageChannel", str | None], None],
    ) -> None:
        """At the end, `on_end` gets what went wrong, or None after a goodbye."""
        self.stream, self._on_end = stream, on_end
        if not (native := lib.kf_channel_open(peer, kind, stream.link)):
            raise OSError(ffi.errno, os.strerror(ffi.errno))
        self._native = ffi.gc(native, lib.kf_channel_close)
        self._flushed = asyncio.Event()
        stream.watch(0, lambda: lib.kf_channel_wake(self._native))

    def look(self) -> None:
        """Acts on a change in the channel's state."""
        if self._native is None:
            return
        state = lib.kf_channel_look(self._native)
        if state.has_ended:
            self._end(self._describe(state))
        elif state.said_goodbye:
            self._flushed.set()

    def cut(self) -> None:
        """Takes what is still in the socket, then ends."""
        if self._native is not None:
            lib.kf_channel_drain(self._native)
            self.look()
            self._end("the connection was cut")

    async def leave(self, timeout: float) -> None:
        """Finishes the messages that were asked for, withdraws the other offers, and says goodbye.

        A link then ends its stream and half-closes. The peer answers with its own end once it has
        checked everything, and until then the link is still resumed.
        """
        loop = self.stream.resources.loop
        deadline = loop.time() + timeout
        if self._native is not None:
            lib.kf_channel_leave(self._native)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._flushed.wait()
        self.stop()
        await self.stream.finish(deadline - loop.time())

    def stop(self) -> None:
        """Lets go of the stream, and leaves it open."""
        native, self._native = self._native, None
        if native is not None:
            self.stream.watch(0)
            ffi.release(native)
            self._flushed.set()

    def _describe(self, state: Any) -> str | None:
        if state.heard_goodbye:
            return None
        if state.violation:
            return f"its connection had to be dropped: {ffi.string(state.violation).decode()}"
        if self.stream.failure is not None:
            return f"the link to it failed ({self.stream.failure})"
        # The kernel reports a failure once, to whichever operation comes first.
        for code in (state.write_error, state.read_error):
            if code and code not in _PEER_HAS_CLOSED:
                return f"the link to it failed ({os.strerror(code)})"
        return "its connection ended without a goodbye, as when a process is killed"

    def _end(self, fault: str | None) -> None:
        if self._native is not None:
            self.stop()
            self.stream.close()
            self._on_end(self, fault)
