"""A byte stream to another host that outlives its TCP connections.

    connected --(reset, dark, bad record)--> broken --(a new handshake)--> connected
                                             broken --(death, link timeout)--> over
    connected --(the peer's end, or close)--> over

C moves the bytes, on its user's thread. This runs on the router's loop, and swaps the connection.
"""

import asyncio
import contextlib
import errno
import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from select import EPOLLIN, EPOLLOUT
from typing import Any, Protocol

from kungfu.native import ffi, lib
from kungfu.native.limits import no_memory_for
from kungfu.transport.addresses import SocketAddress
from kungfu.transport.connections._handshaker import Intent, LinkRequest
from kungfu.transport.connections._monitor import LinkMonitor
from kungfu.transport.connections._resources import RouterResources
from kungfu.transport.connections._stream import ByteStream
from kungfu.transport.connections._tcp import (
    LinkTimes,
    has_unacknowledged,
    health_of,
    reset_on_close,
    round_trip_of,
    window_for,
)
from kungfu.transport.timers import Deadline

logger = logging.getLogger("kungfu")

# With no progress in between, so many of these mean that resuming does not help.
MOST_BAD_RECORDS = 20
_MOST_TIMEOUTS = 6
# How long closing waits for a busy peer to check what its kernel already has.
_CHECK_SECONDS = 1.0
_FINISH_POLL_SECONDS = 0.05
_CAUSES = {
    errno.EPIPE: "closed",
    errno.EBADMSG: "damaged data",
    errno.ETIMEDOUT: "no answer",
    errno.ETIME: "a record stopped halfway",
    errno.ENETRESET: "found by the peer",
}


class LinkOwner(Protocol):
    """What a link needs of its router."""

    resources: RouterResources
    times: LinkTimes

    def resume(self, link: "ResumableLink") -> asyncio.Task[None]: ...
    def count_fault(self, link: "ResumableLink", resumes: int, bad_records: int) -> None: ...
    def forget(self, link: "ResumableLink") -> None: ...


class ResumableLink:
    """Has the face of a `ByteStream`, for channels and for our own lanes."""

    is_local = False
    rings = None
    round_trip = 0.0  # In seconds, as its first connection measured it.
    endpoint: SocketAddress  # The peer's end of the last connection.

    def __init__(
        self, owner: LinkOwner, monitor: LinkMonitor, link_id: bytes, address: str, is_dialler: bool
    ) -> None:
        self._owner, self._monitor, self._times = owner, monitor, owner.times
        self.resources, self.id, self.is_dialler = owner.resources, link_id, is_dialler
        self.link: Any = ffi.new("kf_link *")
        self.address, self.peer = address, ""
        # The dialler numbers its attempts. Both ends keep the number of the last that worked.
        self._attempts = self.generation = 0
        self.is_over = self.closed = False
        # Why it is over, unless the peer has closed it or died.
        self.failure: str | None = None
        # Of the last break: its errno, what we had by then, and when the peer's host last answered.
        self.cause = self.received = 0
        self.heard_at = 0.0
        # The causes of the breaks since either stream last got further.
        self.setbacks: Counter[int] = Counter()
        self._progress, self._connected_at, self._broken_at = 0, 0.0, 0.0
        self._stream: ByteStream | None = None
        self._resuming: asyncio.Task[None] | None = None
        self._events = 0
        self._callback: Callable[[], None] | None = None
        self._is_finishing = self._is_busy = self._was_stalled = False

    def allocate(self, *, is_encrypted: bool) -> None:
        if not lib.kf_link_make_resumable(self.link, is_encrypted, self._monitor.activity_fd):
            raise no_memory_for("a link")

    def request(self, intent: Intent) -> LinkRequest:
        """What to say in the next hello. The link must have no connection."""
        self._attempts += 1
        generation = self._attempts if self.is_dialler else self.generation
        return LinkRequest(self.id, int(intent), generation, self.received)

    def has_ended(self) -> bool:
        """Whether the peer has closed its end, though not all may have been read."""
        if not self.is_over:
            self._pump(to_read=True)
        return self.is_over

    def watch(self, events: int, callback: Callable[[], None] | None = None) -> None:
        """Calls back on the socket's poll(2) `events`, and whenever else the user may move."""
        self._events, self._callback = events, callback
        if self._stream is not None:
            self._stream.watch(events, callback)

    def connect(self, stream: ByteStream, generation: int, peer_received: int) -> None:
        """Goes on over `stream`, which it takes, from the byte that the peer lacks."""
        if generation > self.generation:
            self.disconnect(errno.ENETRESET)
        if self.is_over or generation <= self.generation:
            return stream.close()
        self._stop_resuming()
        is_first, self.generation, self.endpoint = not self.generation, generation, stream.endpoint
        self._stream, self._connected_at = stream, time.monotonic()
        if is_first:
            self.round_trip = round_trip_of(stream.wire.socket)
            self.link.window = window_for(self.round_trip)
        fd = stream.wire.fd
        if peer_received < 0 or lib.kf_link_connect(self.link, fd, stream.tls, peer_received):
            return self.fail(errno.EPROTO, f"the ends of {self._name} disagree on what was sent")
        state = lib.kf_link_pump(self.link, False)
        if self._progress != (progress := self.received + peer_received):
            self._progress = progress
            self.setbacks.clear()
        elif peer_received == state.records.appended:
            del self.setbacks[errno.ETIMEDOUT]
        if self.setbacks[errno.ETIMEDOUT] >= _MOST_TIMEOUTS:
            reason = f"{self._name} connects, but carries no data. Is an MTU too large?"
            return self.fail(errno.ETIMEDOUT, reason)
        if not is_first:
            seconds = self._connected_at - self._broken_at
            text = "%s resumed the link to %s, %.2f s after a break (%s)"
            cause = _CAUSES.get(self.cause) or os.strerror(self.cause).lower()
            logger.warning(text, self.address, self.peer, seconds, cause)
            self._owner.count_fault(self, 1, 0)
        stream.watch(self._events, self._callback)
        # TLS may have read past the handshake.
        self._pump(to_read=bool(stream.tls))

    def abort(self, stream: ByteStream, last_words: bytes) -> None:
        """Closes during its first handshake, which the peer may have finished already."""
        self._stream = stream
        lib.kf_link_connect(self.link, stream.wire.fd, stream.tls, 0)
        if last_words:
            lib.kf_link_send(self.link, last_words, len(last_words))
        self.close()

    def disconnect(self, cause: int) -> None:
        """Drops the connection, if there is one, and sets about getting another."""
        if (stream := self._stream) is None:
            return
        times, now = self._times, time.monotonic()
        silence = health_of(stream.wire.socket).since_answer
        # A peer that is not reading is probed ever more seldom, so its silence says little.
        self.heard_at = now - min(silence, times.dark + times.interval)
        state = lib.kf_link_disconnect(self.link)
        if state.records.peer_has_ended:
            return self.fail(errno.EPIPE)
        # The peer takes an orderly close for a sign of death.
        reset_on_close(stream.wire.socket)
        self._close_stream()
        self.cause, self.received = state.error or cause, state.records.received
        if now - self._connected_at > 3 * times.dark:
            self.setbacks.clear()
        self._broken_at = now
        self.setbacks[self.cause] += 1
        if self.cause == errno.EBADMSG:
            logger.warning("%s got damaged data from %s, and asks again", self.address, self.peer)
            self._owner.count_fault(self, 0, 1)
        if self.setbacks[errno.EBADMSG] >= MOST_BAD_RECORDS:
            return self.fail_as_damaging()
        self._resuming = self._owner.resume(self)
        self._wake()

    def fail(self, code: int, reason: str | None = None) -> None:
        """Gives up. The user gets what has been received, and then -`code`."""
        if not self.is_over and not self.resources.abandoned:
            self.is_over, self.failure = True, reason
            lib.kf_link_fail(self.link, code)
            self._stop_resuming()
            if self._stream is not None:
                lib.kf_link_end(self.link)
                lib.kf_link_pump(self.link, False)
                lib.kf_link_disconnect(self.link)
                self._close_stream()
            self._owner.forget(self)
            self._wake()

    def fail_as_damaging(self, detail: str = "") -> None:
        advice = "Check the network, and both hosts' adapters and memory"
        self.fail(errno.EBADMSG, f"{self._name} keeps damaging data{detail}. {advice}")

    def check(self) -> bool:
        """Looks for a dark connection that keepalive cannot see. Returns whether to look again."""
        is_active = bool(lib.kf_link_take_activity(self.link))
        if (stream := self._stream) is None or not (is_active or self._is_busy):
            return is_active
        health, dark = health_of(stream.wire.socket), self._times.dark
        may_stall = bool(stream.tls) and health.since_data > dark
        self._is_busy, is_stalled = True, False
        # The user of an active link holds its lock most of the time, so that one is left alone.
        if may_stall or not is_active:
            # The last acknowledgements may lie unread, and hold a wide window's memory.
            is_wide = self.link.window > lib.KF_LINK_WINDOW
            state = self._pump(to_read=may_stall or is_wide)
            if self._stream is not stream:
                return True
            lib.kf_link_shrink(self.link)
            self._is_busy = state.is_mid_record or has_unacknowledged(stream.wire.socket)
            is_stalled = may_stall and state.is_mid_record
        if health.is_unanswered and health.since_answer > dark:
            self.disconnect(errno.ETIMEDOUT)
        # Twice, since the rest may have been waiting for us to read.
        elif is_stalled and self._was_stalled:
            self.disconnect(errno.ETIME)
        self._was_stalled = is_stalled
        return is_active or self._is_busy

    async def finish(self, timeout: float) -> None:
        """Closes once the peer has checked all that we sent, or at the latest after `timeout`."""
        try:
            if self.is_over or self.resources.abandoned:
                return
            deadline, patience, woken = Deadline(timeout), Deadline(_CHECK_SECONDS), asyncio.Event()
            self._is_finishing = True
            self.watch(0, woken.set)
            lib.kf_link_end(self.link)
            while not self.is_over and deadline.time_left and not self.resources.abandoned:
                records = self._pump(to_read=True, wake=False).records
                if self.is_over or records.delivered == records.appended:
                    return
                stream = self._stream
                if stream is None or records.has_output or has_unacknowledged(stream.wire.socket):
                    patience = Deadline(_CHECK_SECONDS)
                elif not patience.time_left:
                    return
                woken.clear()
                # No event tells of the kernel's acknowledgement, so this polls too.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(_FINISH_POLL_SECONDS, deadline.time_left)):
                        await woken.wait()
        finally:
            self.close()

    def close(self) -> None:
        """Closes now. The user must have stopped."""
        if not self.closed and not self.resources.abandoned:
            self.watch(0)
            self.fail(errno.EPIPE)
            self.closed = True
            lib.kf_link_release(self.link)

    @property
    def _name(self) -> str:
        return f"the link between {self.address} and {self.peer}"

    def _pump(self, *, to_read: bool, wake: bool = True) -> Any:
        """Moves what the user is not there to move: bytes to send again, and the stream's end."""
        state = lib.kf_link_pump(self.link, to_read)
        if (stream := self._stream) is None:
            return state
        if state.records.peer_has_ended:
            self.fail(errno.EPIPE)
        elif state.error:
            self.disconnect(state.error)
        else:
            if self._is_finishing and not state.records.has_output:
                # This wakes the peer's router, whether or not anybody there is reading.
                with contextlib.suppress(OSError):
                    stream.wire.socket.shutdown(socket.SHUT_WR)
            events = EPOLLOUT * state.records.has_output | EPOLLIN * self._is_finishing
            try:
                self._monitor.watch(stream.wire.fd, events, self._on_events)
            except OSError as error:
                self.fail(errno.ENOMEM, f"cannot watch its socket: {error.strerror}")
            if wake:
                self._wake()
        return state

    def _on_events(self, events: int) -> None:
        self._pump(to_read=events != EPOLLOUT)

    def _wake(self) -> None:
        # Later, since the user may close the link.
        self.resources.loop.call_soon(lambda: self._callback and self._callback())

    def _close_stream(self) -> None:
        if (stream := self._stream) is not None:
            self._stream = None
            self._monitor.forget(stream.wire.fd)
            stream.close()

    def _stop_resuming(self) -> None:
        task, self._resuming = self._resuming, None
        if task is not None and task is not asyncio.current_task(self.resources.loop):
            task.cancel()


# What a channel or a lane runs on.
Stream = ByteStream | ResumableLink
