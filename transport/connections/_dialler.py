"""Reaches a peer: its Unix socket if it is on this host, else each of its addresses in turn."""

import asyncio
import errno
import os
import random
import socket
from collections.abc import Callable
from contextlib import ExitStack
from select import POLLOUT

from kungfu.native import lib
from kungfu.transport.addresses import host_of, join_address, tcp_endpoints, unix_endpoint
from kungfu.transport.connections._handshaker import Handshaker, Identity, Purpose
from kungfu.transport.connections._resources import OwnedSocket, RouterResources
from kungfu.transport.connections._stream import ByteStream
from kungfu.transport.errors import HandshakeError
from kungfu.transport.protocol.frames import GOODBYE, encode

_GOODBYE = encode(GOODBYE)
_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.5
# Enough for one lost SYN, yet short, so that a dark address does not hide the next. It grows.
_FIRST_CONNECT_TIMEOUT = 2.0

# Takes a sentence about the dial so far, and the error behind it.
Report = Callable[[str, OSError | None], None]


class Dialler:
    def __init__(self, resources: RouterResources, handshaker: Handshaker, family: int) -> None:
        self._resources, self._handshaker, self._family = resources, handshaker, family
        # Our own generator: the global one belongs to the user, who may have seeded it.
        self._random = random.Random()
        self.retries = 0

    async def dial(
        self, address: str, purpose: Purpose, is_wanted: Callable[[], bool], report: Report
    ) -> tuple[ByteStream, Identity] | None:
        """Retries while `is_wanted()`. The handshake has no timeout: the peer may just be busy."""
        pause, connect_timeout = _FIRST_PAUSE, _FIRST_CONNECT_TIMEOUT
        while is_wanted():
            stream = await self._connect(address, connect_timeout, report)
            if stream is not None:
                report(f"{address} accepted a connection, but has not answered on it.", None)
                try:
                    return stream, await self._handshaker.as_dialler(stream, purpose)
                except HandshakeError as error:
                    stream.close()
                    raise HandshakeError(f"cannot connect to {address}: {error}") from None
                except OSError as error:
                    stream.close()
                    report(f"The last handshake with {address} failed: {error}.", error)
                except BaseException:
                    # The peer may count the connection already, and take a bare end for a crash.
                    if purpose.lane is None and not self._resources.abandoned:
                        lib.kf_link_send(stream.link, _GOODBYE, len(_GOODBYE))
                    stream.close()
                    raise
            self.retries += 1
            await asyncio.sleep(pause * self._random.uniform(0.5, 1))
            pause = min(1.5 * pause, _LONGEST_PAUSE)
            connect_timeout = min(connect_timeout + 1, 15)
        return None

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
        for family, endpoint in endpoints:
            try:
                with ExitStack() as unless_used:
                    tcp = ByteStream(self._resources, socket.socket(family))
                    unless_used.callback(tcp.close)
                    await _connect_by_tcp(tcp.wire, endpoint, timeout)
                    # The peer may have started listening between our two attempts.
                    if is_same_host and (stream := self._connect_locally(address)):
                        return stream
                    unless_used.pop_all()
                    return tcp
            except OSError as error:
                failures.append(f"{join_address(*endpoint[:2])} ({error.strerror})")
                report(f"The last attempt failed at {', '.join(failures)}.", error)
        return None

    def _connect_locally(self, address: str) -> ByteStream | None:
        """Connects to the Unix socket, if there is one. A full backlog raises, to be retried."""
        family, name = unix_endpoint(address)
        stream = ByteStream(self._resources, socket.socket(family))
        code = stream.wire.socket.connect_ex(name)
        if code == 0:
            return stream
        stream.close()
        if code == errno.EAGAIN:
            raise OSError(code, "too many connections wait to be accepted")
        return None


async def _connect_by_tcp(owned: OwnedSocket, endpoint: tuple[str, int], timeout: float) -> None:
    sock = owned.socket
    code = sock.connect_ex(endpoint)
    if code == errno.EINPROGRESS:
        await owned.wait(POLLOUT, timeout)
        # Asks the kernel, not the clock: it may be this loop that was slow.
        code = sock.connect_ex(endpoint)
    if code == errno.EALREADY:
        code = errno.ETIMEDOUT
    # Dialling a free port of this machine can connect the socket to itself.
    if code in (0, errno.EISCONN):
        code = errno.ECONNREFUSED if sock.getsockname() == sock.getpeername() else 0
    if code:
        raise OSError(code, os.strerror(code))
