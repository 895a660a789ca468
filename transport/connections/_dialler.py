"""Reaches a peer: its Unix socket if it is on this host, else each of its addresses in turn."""

import asyncio
import dataclasses
import errno
import random
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial

from kungfu.native import lib
from kungfu.native.limits import OUT_OF_DESCRIPTORS, SHORTAGE_SECONDS, explain_errno
from kungfu.transport.addresses import host_of, join_address, tcp_endpoints, unix_endpoint
from kungfu.transport.connections._channel import GOODBYE_FRAME
from kungfu.transport.connections._handshaker import Handshaker, Identity, Intent, Purpose
from kungfu.transport.connections._link import ResumableLink, Stream
from kungfu.transport.connections._link_table import LinkTable
from kungfu.transport.connections._stream import ByteStream, connect_by_tcp
from kungfu.transport.connections._tcp import reset_on_close
from kungfu.transport.errors import HandshakeError, TransportError
from kungfu.transport.timers import Deadline

_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.5
# Enough for one lost SYN, yet short, so that a dark address does not hide the next. It grows.
_FIRST_CONNECT_TIMEOUT = 2.0
# Bytes that were damaged in flight look like a refusal, so one has to be confirmed.
_CONFIRMATIONS, _CONFIRM_SECONDS = 4, 1.0

# Takes a sentence about the dial so far, and the error behind it.
Report = Callable[[str, OSError | None], None]


class Dialler:
    def __init__(self, links: LinkTable, handshaker: Handshaker, family: int) -> None:
        self._resources, self._links = links.resources, links
        self._handshaker, self._family = handshaker, family
        # Our own generator: the global one belongs to the user, who may have seeded it.
        self._random = random.Random()
        self.retries = 0

    async def dial(
        self, address: str, purpose: Purpose, is_wanted: Callable[[], bool], report: Report
    ) -> tuple[Stream, Identity] | None:
        """Retries while `is_wanted()`. The handshake has no timeout: the peer may just be busy."""
        with ExitStack() as cleanup:
            # One for all attempts, since the peer may have finished a handshake that we did not.
            @cache
            def link() -> ResumableLink:
                made = self._links.make()
                cleanup.callback(lambda: None if made.generation else made.close())
                return made

            attempt = partial(self._retry, address, purpose, link, is_wanted, report)
            try:
                return await attempt()
            except HandshakeError as refusal:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CONFIRM_SECONDS):
                        for _ in range(_CONFIRMATIONS):
                            with suppress(HandshakeError):
                                return await attempt()
                raise HandshakeError(f"cannot connect to {address}: {refusal}") from None

    async def _retry(
        self,
        address: str,
        purpose: Purpose,
        link: Callable[[], ResumableLink],
        is_wanted: Callable[[], bool],
        report: Report,
    ) -> tuple[Stream, Identity] | None:
        pause, connect_timeout = _FIRST_PAUSE, _FIRST_CONNECT_TIMEOUT
        # A peer that may hold its end of the link would take its loss for our death.
        owed: Deadline | None = None
        shortage: Deadline | None = None

        def note(status: str, error: OSError | None) -> None:
            nonlocal shortage
            report(status, error)
            if error is None or error.errno not in OUT_OF_DESCRIPTORS:
                shortage = None
            elif not (shortage := shortage or Deadline(SHORTAGE_SECONDS)).time_left:
                own, reason = self._handshaker.address, explain_errno(error.errno)
                raise TransportError(f"{own} cannot dial {address}, since {reason}.") from error

        while is_wanted() or (owed is not None and owed.time_left):
            if (stream := await self._connect(address, connect_timeout, note)) is not None:
                report(f"{address} accepted a connection, but has not answered on it.", None)
                try:
                    return await self._shake_hands(stream, purpose, link)
                except OSError as error:
                    note(f"The last handshake with {address} failed: {error}.", error)
                    has_no_link = stream.is_local or isinstance(error, ConnectionRefusedError)
                    if owed is None and purpose.lane is None and not has_no_link:
                        owed = Deadline(self._handshaker.times.timeout)
            self.retries += 1
            await asyncio.sleep(pause * self._random.uniform(0.5, 1))
            pause = min(1.5 * pause, _LONGEST_PAUSE)
            connect_timeout = min(connect_timeout + 1, 15)
        return None

    async def _shake_hands(
        self, stream: ByteStream, purpose: Purpose, get_link: Callable[[], ResumableLink]
    ) -> tuple[Stream, Identity]:
        link = request = None
        try:
            if not stream.is_local and not purpose.is_raw:
                request = (link := get_link()).request(Intent.OPEN)
            purpose = dataclasses.replace(purpose, link=request)
            identity, welcome = await self._handshaker.as_dialler(stream, purpose)
        except BaseException as error:
            # The peer may count the connection already, and take a bare end for a crash.
            if not isinstance(error, OSError | HandshakeError) and not self._resources.abandoned:
                last_words = GOODBYE_FRAME if purpose.lane is None else b""
                if link is not None:
                    link.abort(stream, last_words)
                elif last_words:
                    lib.kf_link_send(stream.link, last_words, len(last_words))
            elif link is not None:
                reset_on_close(stream.wire.socket)
            stream.close()
            raise
        if link is None or request is None:
            return stream, identity
        link.peer = identity.address
        link.connect(stream, request.generation, welcome.received)
        return link, identity

    async def _connect(self, address: str, timeout: float, report: Report) -> ByteStream | None:
        is_same_host = host_of(address) == host_of(self._handshaker.address)
        try:
            if is_same_host and (stream := self._connect_locally(address)):
                return stream
            endpoints = await tcp_endpoints(address, self._family)
        except OSError as error:
            report(f"The last attempt to reach {address} failed: {error}.", error)
            return None
        failures = []
        for endpoint in endpoints:
            try:
                with ExitStack() as unless_used:
                    tcp = await connect_by_tcp(self._resources, endpoint, timeout)
                    unless_used.callback(tcp.close)
                    # The peer may have started listening between our two attempts.
                    if is_same_host and (stream := self._connect_locally(address)):
                        return stream
                    unless_used.pop_all()
                    return tcp
            except OSError as error:
                failures.append(f"{join_address(*endpoint[1][:2])} ({error.strerror})")
                report(f"The last attempt failed at {', '.join(failures)}.", error)
        return None

    def _connect_locally(self, address: str) -> ByteStream | None:
        """Connects to the Unix socket, if there is one. A full backlog raises, to be retried."""
        family, name = unix_endpoint(address)
        stream = ByteStream(self._resources, socket.socket(family), name)
        code = stream.wire.socket.connect_ex(name)
        if code == 0:
            return stream
        stream.close()
        if code == errno.EAGAIN:
            raise OSError(code, "too many connections wait to be accepted")
        return None
