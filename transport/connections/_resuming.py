"""Gets a broken link a new connection, or finds out that its peer has died.

Only the end that first dialled resumes. The other end dials too, but only to ask: the answer shows
that the peer lives, and tells it of the break. A connection that is accepted shows life, so a peer
that is frozen or holds the GIL only delays resuming.
"""

import asyncio
import errno
import ipaddress
import time
from contextlib import ExitStack

from kungfu.transport.addresses import tcp_endpoints
from kungfu.transport.connections._handshaker import Handshaker, Intent, Purpose
from kungfu.transport.connections._link import MOST_BAD_RECORDS, ResumableLink
from kungfu.transport.connections._stream import ByteStream, connect_by_tcp
from kungfu.transport.connections._tcp import health_of
from kungfu.transport.errors import HandshakeError
from kungfu.transport.timers import Deadline

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.2
_CONNECT_SECONDS, _LAST_CONNECT_SECONDS = 2.0, 0.5
# How long a dialler that we cannot reach gets to come back, after its host closed the connection.
_GRACE_SECONDS = 0.4


class Resumer:
    """One link's attempts after one break. The link cancels them once it is connected again."""

    def __init__(self, link: ResumableLink, handshaker: Handshaker, family: int) -> None:
        self._link, self._handshaker, self._family = link, handshaker, family
        self._times = times = handshaker.times
        # The outage may have begun up to one probe's interval after the last answer. The last
        # attempt starts at this deadline.
        self._deadline = Deadline(times.timeout + times.interval, link.heard_at)
        self._grace = Deadline(_GRACE_SECONDS)
        # What the peer's host did, until the peer has answered since.
        self._cause = 0 if link.is_dialler else link.cause
        self._refusals = 0

    async def run(self) -> None:
        link, generation, pause = self._link, self._link.generation, _FIRST_PAUSE
        if link.is_dialler and (repeats := link.setbacks.total() - 1) > 0:
            await asyncio.sleep(min(_FIRST_PAUSE * 1.5 ** min(repeats, 20), _LONGEST_PAUSE))
        while True:
            is_last = not self._deadline.time_left
            if (stream := await self._connect()) and await self._ask(stream):
                pause = self._times.interval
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
        endpoints = [link.endpoint]
        if not link.is_dialler:
            try:
                async with asyncio.timeout(timeout):
                    endpoints = await tcp_endpoints(link.peer, self._family)
            except (OSError, ValueError):
                endpoints = []
            # From here, another host's loopback address is somebody else's.
            if not _is_loopback(link.endpoint[1][0]):
                endpoints = [each for each in endpoints if not _is_loopback(each[1][0])]
        refusers = []
        for endpoint in endpoints:
            try:
                return await connect_by_tcp(link.resources, endpoint, timeout)
            except ConnectionRefusedError:
                refusers.append(endpoint[1][0])
            except OSError:
                pass
        is_refused = len(refusers) == len(endpoints)
        if is_refused and any(_is_same_host(ip, link.endpoint[1][0]) for ip in refusers):
            link.fail(errno.EPIPE)
        # An address that the peer did not dial from may refuse us while it lives, as behind NAT.
        elif self._cause == errno.EPIPE or (refusers and self._cause == errno.ECONNRESET):
            await asyncio.sleep(self._grace.time_left)
            link.fail(errno.EPIPE)
        return None

    async def _ask(self, stream: ByteStream) -> bool:
        """Runs the handshake. Returns whether the peer still has the link."""
        link, began = self._link, time.monotonic()
        request = link.request(Intent.RESUME if link.is_dialler else Intent.PROBE)
        with ExitStack() as unless_used:
            unless_used.callback(stream.close)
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


def _is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def _is_same_host(first: str, second: str) -> bool:
    return first == second or (_is_loopback(first) and _is_loopback(second))
