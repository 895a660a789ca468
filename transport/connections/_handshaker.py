"""Runs the handshake over a new stream, at either end."""

import array
import contextlib
import logging
import os
import socket
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from select import POLLIN, POLLOUT
from typing import Any

from kungfu.native import create_shared, lib
from kungfu.transport.addresses import normalise
from kungfu.transport.connections._stream import ByteStream
from kungfu.transport.connections._tls import TLS, make_context
from kungfu.transport.errors import HandshakeError
from kungfu.transport.protocol import ForeignProtocolError, Handshake, check_membership
from kungfu.transport.protocol.frames import Kind

logger = logging.getLogger("kungfu")

# A fourth kind of connection, which stays idle so that keepalive always runs on it.
WATCH = 3
_TLS_FIRST_BYTE = b"\x16"


@dataclass(frozen=True)
class Identity:
    """Who the other router says that it is."""

    address: str
    # Tells a restarted router from the one that had its address before.
    incarnation: bytes
    started_at: float


@dataclass(frozen=True)
class Purpose:
    """What a connection is for: frames of one kind, or the lane of this name."""

    kind: int
    lane: bytes | None = None
    rings: bool = False


@dataclass(repr=False)
class Handshaker:
    secret: bytes
    job_id: str
    version: int
    shared_memory: bool
    link_timeout: float
    tls: TLS | None
    address: str = ""

    def __post_init__(self) -> None:
        self._client_tls = None if self.tls is None else make_context(self.tls, server=False)
        self._server_tls = None if self.tls is None else make_context(self.tls, server=True)
        self._incarnation, self._started_at = os.urandom(16), time.monotonic()
        self._warned_of_memory = False

    async def as_dialler(self, stream: ByteStream, purpose: Purpose) -> Identity:
        """The dialler's part. An OSError is worth another try, and a HandshakeError is not."""
        self._set_keepalive(stream, purpose)
        if self._client_tls is not None and not stream.is_local:
            stream.encrypt(self._client_tls, server=False)
        handshake = Handshake(self.secret)
        hello = handshake.write(
            job=self.job_id,
            version=self.version,
            kind=int(purpose.kind),
            lane=purpose.lane,
            **self._own_identity(),
        )
        await _write(stream, hello)
        challenge = await _read(stream, handshake)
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
            await _write(stream, handshake.write(rings=bool(fds)), fds)
        welcome = await _read(stream, handshake)
        if welcome["busy"]:
            raise ConnectionRefusedError("the peer holds too many lanes that nobody has accepted")
        if not welcome["rings"]:
            stream.drop_rings()
        return identity

    async def as_acceptor(
        self,
        stream: ByteStream,
        on_hello: Callable[[], None],
        has_room: Callable[[str, bytes], bool],
    ) -> tuple[Identity, Purpose]:
        """The acceptor's part. Calls `on_hello` once the dialler looks like a member."""
        handshake = Handshake(self.secret)
        try:
            hello = await self._read_hello(stream, handshake)
        except ForeignProtocolError:
            raise
        except HandshakeError as error:
            await _write(stream, handshake.refuse(str(error)))
            raise
        on_hello()
        identity, purpose = _identity(hello), Purpose(hello["kind"], hello["lane"])
        self._set_keepalive(stream, purpose)
        may_share = self.shared_memory and stream.is_local
        await _write(stream, handshake.write(rings=may_share, **self._own_identity()))
        fds: list[int] = []
        try:
            proof = await _read(stream, handshake, fds)
            if proof["rings"] and may_share and fds:
                try:
                    stream.map_rings(fds[0], 1)
                except OSError as error:
                    self._warn_of_memory(error)
        finally:
            for fd in fds:
                os.close(fd)
        busy = purpose.lane is not None and not has_room(identity.address, purpose.lane)
        await _write(stream, handshake.write(rings=stream.rings is not None, busy=busy))
        if busy:
            raise ConnectionRefusedError("too many lanes wait to be accepted")
        return identity, purpose

    async def _read_hello(self, stream: ByteStream, handshake: Handshake) -> dict[str, Any]:
        if not stream.is_local and await _peek(stream) == _TLS_FIRST_BYTE:
            if self._server_tls is None:
                raise HandshakeError("the dialler uses TLS and the listener does not")
            stream.encrypt(self._server_tls, server=True)
        hello = await _read(stream, handshake)
        if self._server_tls is not None and not stream.is_local and stream.tunnel is None:
            raise HandshakeError("the listener requires TLS. Give every member tls=, or none.")
        check_membership(hello, self.job_id, self.version)
        if not 0 <= hello["kind"] <= WATCH:
            raise ForeignProtocolError("the other end asked for an unknown kind of connection")
        return hello

    def _own_identity(self) -> dict[str, Any]:
        return {
            "nonce": os.urandom(16),
            "address": self.address,
            "incarnation": self._incarnation,
            "age": time.monotonic() - self._started_at,
        }

    def _set_keepalive(self, stream: ByteStream, purpose: Purpose) -> None:
        if purpose.lane is None or purpose.kind == Kind.CONTROL:
            stream.enable_keepalive(self.link_timeout, even_while_sending=purpose.lane is not None)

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


async def _peek(stream: ByteStream) -> bytes:
    while True:
        try:
            return stream.plain.socket.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            await stream.plain.wait(POLLIN)


async def _write(stream: ByteStream, record: bytes, fds: list[int] | None = None) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    while record:
        try:
            record = record[stream.plain.socket.sendmsg([record], rights, socket.MSG_NOSIGNAL) :]
            rights = []
        except BlockingIOError:
            await stream.plain.wait(POLLOUT)
        except OSError as error:
            raise _explain(stream, error) from None


async def _read(
    stream: ByteStream, handshake: Handshake, fds: list[int] | None = None
) -> dict[str, Any]:
    """Reads a record, and into `fds` one passed descriptor. The kernel discards any other."""
    while True:
        room = socket.CMSG_LEN(4) if fds == [] else 0
        try:
            data, extras, _, _ = stream.plain.socket.recvmsg(
                handshake.missing(), room, socket.MSG_CMSG_CLOEXEC
            )
        except BlockingIOError:
            await stream.plain.wait(POLLIN)
            continue
        for level, what, numbers in extras:
            if fds is not None and (level, what) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                fds.extend(array.array("i", numbers))
        if not data:
            raise _explain(stream, ConnectionResetError("closed during the handshake"))
        if (fields := handshake.feed(data)) is not None:
            return fields


def _explain(stream: ByteStream, error: OSError) -> Exception:
    failure = None if stream.tunnel is None else stream.tunnel.failure
    if not isinstance(failure, ssl.SSLError):
        return failure or error
    if isinstance(failure, ssl.SSLCertVerificationError):
        cause = f"our authority does not vouch for its certificate ({failure.verify_message})"
    elif "ALERT" in (failure.reason or ""):
        cause = f"it rejected our certificate ({failure.reason})"
    else:
        cause = f"it does not seem to use TLS ({failure.reason})"
    return HandshakeError(
        f"TLS failed: {cause}. Every member needs a current certificate from the same authority."
    )
