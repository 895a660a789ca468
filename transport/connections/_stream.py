"""One connection: a TCP or Unix socket, with its TLS or its shared-memory rings.

Between hosts it is TCP, and serves a resumable link unless it is a user's lane. Within a host it is
the peer's Unix socket, or TCP if that is out of reach. Rings go beside a Unix socket. If either end
cannot have their memory, both keep to the socket.

These are raw sockets, not asyncio transports. One code path then serves TCP, Unix sockets and
rings, can pass descriptors, and can lend a socket with no byte read ahead.
"""

import asyncio
import contextlib
import errno
import os
import select
import socket
from collections.abc import Callable
from typing import Any

from kungfu.native import SharedMapping, ffi, lib
from kungfu.native.limits import no_memory_for
from kungfu.transport.addresses import SocketAddress
from kungfu.transport.connections._resources import OwnedSocket, RouterResources
from kungfu.transport.connections._tcp import has_unacknowledged
from kungfu.transport.connections._tls import TlsContext
from kungfu.transport.connections._tunnel import TlsTunnel


class ByteStream:
    """Carries a handshake. Then it is used as it is, or serves a resumable link."""

    # Only a resumable link has more to say of its end than an errno.
    failure = None
    round_trip = 0.0  # Nor does it measure this.

    def __init__(self, resources: RouterResources, sock: socket.socket, remote: Any) -> None:
        self.resources = resources
        self.endpoint: SocketAddress = sock.family, remote
        self.is_local = self.endpoint[0] == socket.AF_UNIX
        # The two differ with a tunnel: `wire` faces the network, and `plain` the user.
        self.wire = self.plain = OwnedSocket(resources, sock)
        self.link: Any = ffi.new("kf_link *", {"fd": self.plain.fd})
        self.tls: Any = ffi.NULL
        self.rings: SharedMapping | None = None
        self._tunnel: TlsTunnel | None = None
        if not self.is_local:
            with contextlib.suppress(OSError):  # Already reset: the first read will say so.
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def closed(self) -> bool:
        return self.wire.closed

    def has_ended(self) -> bool:
        """Whether the peer has closed its end, though not all may have been read."""
        poll = select.poll()
        poll.register(self.plain.fd, select.POLLRDHUP)
        return bool(poll.poll(0))

    def watch(self, events: int, callback: Callable[[], None] | None = None) -> None:
        self.plain.watch(events, callback)

    def encrypt(self, context: TlsContext, *, server: bool) -> None:
        self.tls = lib.kf_tls_new(context.native, self.wire.fd, server)
        if not self.tls:
            raise no_memory_for("TLS")

    def open_tunnel(self) -> None:
        self._tunnel = TlsTunnel(self.wire, self.tls)
        self.plain = self._tunnel.plain
        self.link.fd = self.plain.fd

    def map_rings(self, fd: int, side: int) -> None:
        self.rings = SharedMapping(fd, lib.kf_link_rings_size())
        lib.kf_link_attach_rings(self.link, self.rings.pointer, side)

    def drop_rings(self) -> None:
        if self.rings is not None:
            self.link.incoming = self.link.outgoing = ffi.NULL
            self.rings.close()
            self.rings = None

    def close(self) -> None:
        self.link.fd = -1
        self.drop_rings()
        if self._tunnel is not None:
            self._tunnel.close()
            self._tunnel = None
        self.wire.close()
        tls, self.tls = self.tls, ffi.NULL
        # A fork may have caught another thread inside OpenSSL.
        if tls and not self.resources.abandoned:
            lib.kf_tls_free(tls)

    async def finish(self, timeout: float) -> None:
        """Closes once the peer's kernel has all that we sent, however busy the peer itself is.

        Closing a TCP socket sooner lets any late input reset it, which discards unsent output.
        """
        try:
            if self.is_local or self.closed or self.resources.abandoned:
                return
            loop = self.resources.loop
            deadline, pause = loop.time() + timeout, 0.001
            with contextlib.suppress(OSError):
                self.plain.socket.shutdown(socket.SHUT_WR)
            # No event tells of an acknowledgement, so this polls.
            while not self.closed and not self._delivered() and loop.time() < deadline:
                await asyncio.sleep(pause)
                pause = min(1.5 * pause, 0.01)
        finally:
            self.close()

    def _delivered(self) -> bool:
        peer_ended = self._discard_input()
        if self._tunnel is not None and not self._tunnel.flushed:
            return False
        return peer_ended or not has_unacknowledged(self.wire.socket)

    def _discard_input(self) -> bool:
        try:
            return not all(self.plain.socket.recv(256 << 10) for _ in range(64))
        except BlockingIOError:
            return False
        except OSError:
            return True


async def connect_by_tcp(
    resources: RouterResources, endpoint: SocketAddress, timeout: float
) -> ByteStream:
    family, remote = endpoint
    stream = ByteStream(resources, sock := socket.socket(family), remote)
    try:
        code = sock.connect_ex(remote)
        if code == errno.EINPROGRESS:
            await stream.wire.wait(select.POLLOUT, timeout)
            # Asks the kernel, not the clock: it may be this loop that was slow.
            code = sock.connect_ex(remote)
        if code == errno.EALREADY:
            code = errno.ETIMEDOUT
        # Dialling a free port of this machine can connect the socket to itself.
        if code in (0, errno.EISCONN):
            code = errno.ECONNREFUSED if sock.getsockname() == sock.getpeername() else 0
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        stream.close()
        raise
    return stream
