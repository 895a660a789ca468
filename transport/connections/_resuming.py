"""Gets a broken link a new connection, or finds out that its peer has died.

Only the end that first dialled resumes. The other end dials too, but only to ask: the answer shows
that the peer lives, and tells it of the break. A connection that is accepted shows life, so a peer
that is frozen or holds the GIL only delays resuming.

A hello's `link` is `[id, intent, generation, received]`. The link's dialler picks the 16 random
bytes of `id`. `generation` numbers its attempts, so that a late one cannot replace a newer. Each
end goes on from the other's `received`. The intents are:

    OPEN    a new link. If its id is known, the last welcome was lost, and this resumes it
    RESUME  this connection replaces the broken one
    PROBE   from the link's acceptor: the connection of this generation has broken

The welcome's `ended` is nil if the link is known. Otherwise it is why the link was given up, or
empty. After a break:

    the dial is refused, or the link is unknown there    it ends: the peer has died
    the last connection was closed in good order         it ends, unless the peer accepts a dial
                                                         or is back within the grace
    the connection is accepted, but not answered         it waits
    nothing answers                                      it fails `link_timeout` after the last
                                                         answer, and one last attempt
    it keeps breaking, with no progress in between       it fails

A refusal by an address that the link's dialler did not come from counts only after a reset.
"""

import asyncio
import errno
import time
from contextlib import ExitStack

from kungfu.transport.addresses import is_loopback, tcp_endpoints
from kungfu.transport.connections._handshaker import Handshaker, Intent, Purpose
from kungfu.transport.connections._link import MOST_BAD_RECORDS, ResumableLink
from kungfu.transport.connections._stream import ByteStream, connect_by_tcp
from kungfu.transport.connections._tcp import health_of, reset_on_close
from kungfu.transport.errors import HandshakeError
from kungfu.transport.timers import Deadline

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2
_CONNECT_SECONDS, _LAST_CONNECT_SECONDS = 2.0, 0.5
# How long the peer gets to come back when the signs of its death are doubtful, and when they are
# all but sure. A dialler's own address may refuse us while it lives, as behind NAT.
_GRACE_SECONDS, _SHORT_GRACE_SECONDS = 0.4, 0.1
# Each is longer by twice the way back, which takes up to 5 round trips: news of the break, TCP's
# handshake, that of TLS, and ours.
_ROUND_TRIPS_TO_RETURN = 10
# A connection that was made, and broke at once.
_BROKEN = (errno.ECONNRESET, errno.ECONNABORTED, errno.ENOTCONN)


class Resumer:
    """One link's attempts after one break. The link cancels them once it is connected again."""

    def __init__(self, link: ResumableLink, handshaker: Handshaker, family: int) -> None:
        self._link, self._handshaker, self._family = link, handshaker, family
        self._times = times = handshaker.times
        # The outage may have begun up to one probe's interval after the last answer. The last
        # attempt starts at this deadline.
        self._deadline = Deadline(times.timeout + times.interval, link.heard_at)
        self._began = time.monotonic()
        # What the peer's host did, until the peer has answered since.
        self._cause = link.cause
        self._refusals = 0

    async def run(self) -> None:
        link, generation, pause = self._link, self._link.generation, _FIRST_PAUSE
        if link.is_dialler and (repeats := link.setbacks.total() - 1) > 0:
            await asyncio.sleep(min(_FIRST_PAUSE * 1.5 ** min(repeats, 20), _LONGEST_PAUSE))
        while not link.resources.abandoned:
            is_last = not self._deadline.time_left
            if (stream := await self._connect()) and await self._ask(stream):
                pause = _GRACE_SECONDS
            # By now the link may have broken again, and have a new task for that.
            if link.is_over or link.generation != generation:
                return
            if is_last and not self._deadline.time_left:
                return link.fail(errno.ETIMEDOUT, f"no answer for {self._times.timeout:g} s")
            await asyncio.sleep(min(pause, self._deadline.time_left))
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    async def _connect(self) -> ByteStream | None:
        """Also ends the link if the failure to connect means death."""
        link = self._link
        timeout = min(self._deadline.time_left, _CONNECT_SECONDS) or _LAST_CONNECT_SECONDS
        if self._cause == errno.EPIPE:
            timeout = _GRACE_SECONDS
        timeout += link.round_trip
        source, endpoints = link.endpoint[1][0], [link.endpoint]
        if not link.is_dialler:
            try:
                async with asyncio.timeout(timeout):
                    endpoints = await tcp_endpoints(link.peer, self._family)
            except (OSError, ValueError):
                endpoints = []
        refusers = []
        for endpoint in endpoints:
            try:
                # From here, another host's loopback address is somebody else's.
                if is_loopback(endpoint[1][0]) and not is_loopback(source):
                    raise ConnectionRefusedError
                return await connect_by_tcp(link.resources, endpoint, timeout)
            except ConnectionRefusedError:
                refusers.append(endpoint[1][0])
            except OSError as error:
                if error.errno in _BROKEN:
                    return None
        if len(refusers) == len(endpoints) and any(_is_same_host(ip, source) for ip in refusers):
            await self._declare_dead(0 if link.is_dialler else _SHORT_GRACE_SECONDS)
        # We never close a live link in good order, and the kernel of a dead process does.
        elif self._cause == errno.EPIPE or (refusers and self._cause == errno.ECONNRESET):
            await self._declare_dead(_GRACE_SECONDS)
        return None

    async def _declare_dead(self, grace: float) -> None:
        if grace:
            grace += _ROUND_TRIPS_TO_RETURN * self._link.round_trip
        await asyncio.sleep(Deadline(grace, self._began).time_left)
        self._link.fail(errno.EPIPE)

    async def _ask(self, stream: ByteStream) -> bool:
        """Runs the handshake. Returns whether the peer still has the link."""
        link, began = self._link, time.monotonic()
        request = link.request(Intent.RESUME if link.is_dialler else Intent.PROBE)
        with ExitStack() as unless_used:
            unless_used.callback(stream.close)
            unless_used.callback(reset_on_close, stream.wire.socket)
            try:
                _, welcome = await self._handshaker.as_dialler(stream, Purpose(0, link=request))
            except OSError:
                # The time for which the peer's host answered was no outage.
                answered_at = time.monotonic() - health_of(stream.wire.socket).since_answer
                self._deadline.started += max(answered_at - began, 0)
                return False
            except HandshakeError as error:
                self._refusals += 1
                if self._refusals == MOST_BAD_RECORDS:
                    link.fail_as_damaging(f", or another program has the address ({error})")
                return False
            if welcome.ended is not None:
                link.fail(errno.EPIPE, welcome.ended or None)
                return False
            self._deadline.started, self._cause = time.monotonic(), 0
            if link.is_dialler:
                unless_used.pop_all()
                link.connect(stream, request.generation, welcome.received)
            return True


def _is_same_host(first: str, second: str) -> bool:
    return first == second or (is_loopback(first) and is_loopback(second))
