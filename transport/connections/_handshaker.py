"""Runs the handshake over a new stream, at either end."""

import contextlib
import enum
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kungfu.native import create_shared, lib
from kungfu.transport.addresses import normalise
from kungfu.transport.connections._handshake_io import HandshakeIO
from kungfu.transport.connections._stream import ByteStream
from kungfu.transport.connections._tcp import LinkTimes, set_keepalive
from kungfu.transport.connections._tls import SAME_ENCRYPTION, TlsContext
from kungfu.transport.errors import HandshakeError
from kungfu.transport.kinds import WATCH, Kind
from kungfu.transport.protocol import ForeignProtocolError, Handshake, check_membership

logger = logging.getLogger("kungfu")


@dataclass(frozen=True)
class Identity:
    """Who the other router says that it is."""

    address: str
    # Tells a restarted router from the one that had its address before.
    incarnation: bytes
    started_at: float


class Intent(enum.IntEnum):
    OPEN = 0
    RESUME = 1
    PROBE = 2  # From the end that accepted the link: do you still have it?


class LinkRequest(NamedTuple):
    """What a hello says of the resumable link that its connection is for."""

    id: bytes
    intent: int
    generation: int
    received: int


@dataclass(frozen=True)
class Purpose:
    """What a connection is for: frames of one kind, or the lane of this name."""

    kind: int
    lane: bytes | None = None
    rings: bool = False
    # Lent to a user as a socket, and so not resumable.
    is_raw: bool = False
    link: LinkRequest | None = None


class Welcome(NamedTuple):
    busy: bool = False
    # Of a link that was asked for: the bytes that this end has, or why it is over ("" if unknown).
    received: int = 0
    ended: str | None = None


@dataclass(repr=False)
class Handshaker:
    secret: bytes
    job_id: str
    version: int
    shared_memory: bool
    times: LinkTimes
    tls: TlsContext | None
    address: str = ""

    def __post_init__(self) -> None:
        self._incarnation, self._started_at = os.urandom(16), time.monotonic()
        self._warned_of_memory = False

    async def as_dialler(self, stream: ByteStream, purpose: Purpose) -> tuple[Identity, Welcome]:
        """The dialler's part. An OSError is worth another try. A HandshakeError seldom is."""
        handshake, io = self._begin(stream)
        if self.tls is not None and not stream.is_local:
            await io.start_tls(self.tls, server=False)
        hello = handshake.write(
            job=self.job_id,
            version=self.version,
            kind=int(purpose.kind),
            lane=purpose.lane,
            link=purpose.link,
            **self._own_identity(),
        )
        await io.write(hello)
        challenge = await io.read()
        identity = _identity(challenge)
        with contextlib.ExitStack() as cleanup:
            fds = []
            if purpose.rings and challenge["rings"] and self.shared_memory and stream.is_local:
                try:
                    fd = create_shared(lib.kf_link_rings_size())
                    cleanup.callback(os.close, fd)
                    stream.map_rings(fd, 0)
                    fds.append(fd)
                except OSError as error:
                    self._warn_of_memory(error)
            await io.write(handshake.write(rings=bool(fds)), fds)
        fields = await io.read()
        welcome = Welcome(*(fields[name] for name in Welcome._fields))
        if welcome.busy:
            raise ConnectionRefusedError("the peer is closing, or holds too many unaccepted lanes")
        if not fields["rings"]:
            stream.drop_rings()
        self._end(stream, purpose)
        return identity, welcome

    async def as_acceptor(
        self,
        stream: ByteStream,
        on_hello: Callable[[], None],
        answer: Callable[[Identity, Purpose], Welcome],
    ) -> tuple[Identity, Purpose]:
        """The acceptor's part. `on_hello` is called for a likely member, and may refuse it."""
        handshake, io = self._begin(stream)
        wants_tls = not stream.is_local and await io.begins_with_tls()
        if wants_tls and self.tls is not None:
            await io.start_tls(self.tls, server=True)
        try:
            if wants_tls and self.tls is None:
                raise HandshakeError("the dialler uses TLS and the listener does not")
            hello = await io.read()
            identity, purpose = _identity(hello), self._check_hello(stream, hello)
            on_hello()
        except ForeignProtocolError:
            raise
        except HandshakeError as error:
            await io.write(handshake.refuse(str(error)))
            raise
        may_share = self.shared_memory and stream.is_local
        await io.write(handshake.write(rings=may_share, **self._own_identity()))
        fds: list[int] = []
        try:
            proof = await io.read(fds)
            if proof["rings"] and may_share and fds:
                try:
                    stream.map_rings(fds[0], 1)
                except OSError as error:
                    self._warn_of_memory(error)
        finally:
            for fd in fds:
                os.close(fd)
        welcome = answer(identity, purpose)
        await io.write(handshake.write(rings=stream.rings is not None, **welcome._asdict()))
        if welcome.busy:
            raise ConnectionRefusedError("no room for this connection")
        self._end(stream, purpose)
        return identity, purpose

    def _check_hello(self, stream: ByteStream, hello: dict[str, Any]) -> Purpose:
        if self.tls is not None and not stream.is_local and not stream.tls:
            raise HandshakeError(f"the listener requires TLS. {SAME_ENCRYPTION}")
        match hello["link"]:
            case None if stream.is_local or hello["lane"] is not None:
                link = None
            case [bytes(), int(), int(), int()] as fields if not stream.is_local:
                link = LinkRequest(*fields)
            case _:
                raise ForeignProtocolError("the other end sent a malformed handshake")
        # A router that has since taken the address just says that it has no such link.
        if link is None or link.intent == Intent.OPEN:
            check_membership(hello, self.job_id, self.version)
        if not 0 <= hello["kind"] <= WATCH:
            raise ForeignProtocolError("the other end asked for an unknown kind of connection")
        return Purpose(hello["kind"], hello["lane"], link=link)

    def _begin(self, stream: ByteStream) -> tuple[Handshake, HandshakeIO]:
        if not stream.is_local:
            # A handshake never fills the peer's buffers.
            set_keepalive(stream.wire.socket, self.times, while_sending=self.times.dark)
        handshake = Handshake(self.secret)
        return handshake, HandshakeIO(stream, handshake, self.times.dark)

    def _end(self, stream: ByteStream, purpose: Purpose) -> None:
        if stream.is_local:
            return
        if purpose.link is not None:
            return set_keepalive(stream.wire.socket, self.times)
        if purpose.kind == Kind.CONTROL:
            # A write just before the probes give up starts the count again, so it must fit twice.
            seconds = max(0.5, 0.35 * min(self.times.timeout, 86400))
            set_keepalive(stream.wire.socket, self.times, while_sending=seconds)
        else:
            set_keepalive(stream.wire.socket, None)
        if stream.tls:
            stream.open_tunnel()

    def _own_identity(self) -> dict[str, Any]:
        return {
            "nonce": os.urandom(16),
            "address": self.address,
            "incarnation": self._incarnation,
            "age": time.monotonic() - self._started_at,
        }

    def _warn_of_memory(self, error: OSError) -> None:
        if not self._warned_of_memory:
            self._warned_of_memory = True
            logger.warning("no shared memory (%s): using slower sockets within this host", error)


def _identity(fields: dict[str, Any]) -> Identity:
    try:
        address = normalise(fields["address"])
    except ValueError:
        raise ForeignProtocolError("the other end gave a malformed address") from None
    return Identity(address, fields["incarnation"], time.monotonic() - fields["age"])
