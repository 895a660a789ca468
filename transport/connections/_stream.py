"""One connection's bytes, whether they travel by TCP, TLS, a Unix socket or shared memory."""

import array
import asyncio
import contextlib
import fcntl
import socket
import ssl
import termios
from typing import Any

from kungfu.native import SharedMapping, ffi, lib
from kungfu.transport.connections._resources import OwnedSocket, RouterResources
from kungfu.transport.connections._tls import TlsTunnel


class ByteStream:
    def __init__(self, resources: RouterResources, sock: socket.socket) -> None:
        self.resources = resources
        self.is_local = sock.family == socket.AF_UNIX
        # The two differ under TLS: `wire` faces the network, and `plain` the user.
        self.wire = self.plain = OwnedSocket(resources, sock)
        self.link: Any = ffi.new("kf_link *", {"fd": self.plain.fd})
        self.tunnel: TlsTunnel | None = None
        self.rings: SharedMapping | None = None
        if not self.is_local:
            with contextlib.suppress(OSError):  # Already reset: the first read will say so.
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def encrypt(self, context: ssl.SSLContext, *, server: bool) -> None:
        self.tunnel = TlsTunnel(self.wire, context, server=server)
        self.plain = self.tunnel.plain
        self.link.fd = self.plain.fd

    def map_rings(self, fd: int, side: int) -> None:
        self.rings = SharedMapping(fd, lib.kf_link_rings_size())
        lib.kf_link_attach_rings(self.link, self.rings.pointer, side)

    def drop_rings(self) -> None:
        if self.rings is not None:
            self.link.incoming = self.link.outgoing = ffi.NULL
            self.rings.close()
            self.rings = None

    def enable_keepalive(self, within: float, *, even_while_sending: bool) -> None:
        """Has the kernel probe the link. It answers for a process that is busy or frozen.

        Keepalive alone works only while nothing waits to be acknowledged. TCP_USER_TIMEOUT covers
        that case, but also kills a healthy peer that is not reading: it suits quiet links only.
        """
        if self.is_local:
            return
        within = min(within, 86400)
        interval = max(1, int(within / 10))
        sock = self.wire.socket
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
        probes = max(1, int(0.7 * within / interval) - 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, probes)
        if even_while_sending:
            # A write just before the probes give up starts the count again, so it must fit twice.
            milliseconds = max(500, int(0.35 * within * 1000))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    def close(self) -> None:
        self.link.fd = -1
        self.drop_rings()
        if self.tunnel is not None:
            self.tunnel.close()
        self.wire.close()

    async def finish(self, timeout: float) -> None:
        """Closes once the peer's kernel has all that we sent, however busy the peer itself is.

        Closing a TCP socket sooner lets any late input reset it, which discards unsent output.
        """
        try:
            if self.is_local or self.wire.closed or self.resources.abandoned:
                return
            loop = self.resources.loop
            deadline, pause = loop.time() + timeout, 0.001
            with contextlib.suppress(OSError):
                self.plain.socket.shutdown(socket.SHUT_WR)
            # No event tells of an acknowledgement, so this polls.
            while not self.wire.closed and not self._delivered() and loop.time() < deadline:
                await asyncio.sleep(pause)
                pause = min(1.5 * pause, 0.01)
        finally:
            self.close()

    def _delivered(self) -> bool:
        peer_ended = self._discard_input()
        if self.tunnel is not None and not self.tunnel.flushed:
            return False
        unacknowledged = array.array("i", [0])
        fcntl.ioctl(self.wire.fd, termios.TIOCOUTQ, unacknowledged)
        # The FIN counts as one byte, and its acknowledgement is often delayed.
        return peer_ended or unacknowledged[0] <= 1

    def _discard_input(self) -> bool:
        try:
            return not all(self.plain.socket.recv(256 << 10) for _ in range(64))
        except BlockingIOError:
            return False
        except OSError:
            return True
