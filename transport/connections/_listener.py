"""Accepts connections, and bounds what unauthenticated ones can cost the members.

Every handshake has its own task, so a silent one delays nobody. The number of such tasks is
bounded by dropping the oldest. A member that is dropped by mistake dials again.
"""

import asyncio
import errno
import logging
import socket
from collections.abc import Callable
from functools import partial
from select import POLLIN

from kungfu.transport.addresses import advertised, split_address, tcp_endpoints, unix_endpoint
from kungfu.transport.connections._handshaker import Handshaker, Identity, Purpose
from kungfu.transport.connections._lanes import LaneAcceptor
from kungfu.transport.connections._resources import OwnedSocket, RouterResources
from kungfu.transport.connections._stream import ByteStream
from kungfu.transport.errors import HandshakeError, TransportError

logger = logging.getLogger("kungfu")

# Well under the usual limit of 1024 descriptors, even at the three that TLS takes for each.
MOST_AWAITING_HELLO = 128
_MOST_AWAITING_PROOF = 4096
# Few enough that a member's hello is read before newer connections can push it out.
_ACCEPTS_PER_TURN = 16
_BACKLOG = 4096


class Listener:
    def __init__(
        self,
        resources: RouterResources,
        handshaker: Handshaker,
        family: int,
        timeout: float,
        lanes: LaneAcceptor,
        on_peer: Callable[[ByteStream, Identity, Purpose], None],
    ) -> None:
        self._resources, self._handshaker, self._family = resources, handshaker, family
        # A dialler that has sent a valid hello may just be busy, so it gets as long as a call.
        self._proof_timeout = max(timeout, handshaker.link_timeout)
        self._lanes, self._on_peer = lanes, on_peer
        self._sockets: list[OwnedSocket] = []
        # Oldest first.
        self._awaiting_hello: dict[ByteStream, asyncio.Task[None]] = {}
        self._awaiting_proof: dict[ByteStream, asyncio.Task[None]] = {}
        self._admitted: set[ByteStream] = set()

    async def bind(self, address: str, advertise: str | None) -> str:
        """Starts listening, and returns the address that peers dial."""
        try:
            tcp = await self._bind_tcp(address)
            public = advertised(address, advertise, tcp.socket.getsockname()[1])
            # First, so that a peer on this host that can reach the TCP port can reach this one too.
            self._bind_local(public)
            tcp.socket.listen(_BACKLOG)
        except OSError as error:
            host, port = split_address(address)
            hint = {
                errno.EADDRINUSE: f" Port {port} is taken: choose another, or 0 for any free one.",
                errno.EADDRNOTAVAIL: f" No interface of this machine has the address {host}.",
            }.get(error.errno or 0, "")
            reason = error.strerror or error
            raise TransportError(f"cannot listen on {address}: {reason}.{hint}") from error
        for listening in self._sockets:
            self._resume(listening)
        return public

    def close(self) -> None:
        for listening in self._sockets:
            listening.close()

    async def _bind_tcp(self, address: str) -> OwnedSocket:
        failures = []
        for endpoint_family, endpoint in await tcp_endpoints(address, self._family):
            owned = None
            try:
                owned = OwnedSocket(self._resources, socket.socket(endpoint_family))
                owned.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                owned.socket.bind(endpoint)
            except OSError as error:
                if owned is not None:
                    owned.close()
                # Moving on would leave the name's diallers with whoever has the port.
                if error.errno == errno.EADDRINUSE:
                    raise
                failures.append(error)
            else:
                self._sockets.append(owned)
                return owned
        raise failures[0]

    def _bind_local(self, public: str) -> None:
        family, name = unix_endpoint(public)
        owned = OwnedSocket(self._resources, socket.socket(family))
        try:
            owned.socket.bind(name)
            owned.socket.listen(_BACKLOG)
        except OSError as error:
            owned.close()
            if error.errno == errno.EADDRINUSE:
                raise TransportError(f"another router here already goes by {public}") from error
            logger.warning("no Unix socket (%s): using TCP within this host", error)
        else:
            self._sockets.append(owned)

    def _resume(self, listening: OwnedSocket) -> None:
        if not listening.closed:
            listening.watch(POLLIN, partial(self._accept, listening))

    def _accept(self, listening: OwnedSocket) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                stream = ByteStream(self._resources, listening.socket.accept()[0])
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError as error:
                # Out of descriptors or memory. Take some back, and do not spin meanwhile.
                logger.debug("cannot accept a connection: %s", error)
                pause = 0.001 if self._awaiting_hello else 0.1
                _drop_oldest(self._awaiting_hello, keep=len(self._awaiting_hello) // 2)
                listening.watch(0)
                self._resources.loop.call_later(pause, self._resume, listening)
                return
            task = self._awaiting_hello[stream] = self._resources.spawn(self._admit(stream))
            # Not a `finally`: a task that is cancelled before it starts runs none of its code.
            task.add_done_callback(partial(self._clean_up, stream))
            _drop_oldest(self._awaiting_hello, keep=MOST_AWAITING_HELLO)

    async def _admit(self, stream: ByteStream) -> None:
        def on_hello() -> None:
            self._awaiting_proof[stream] = self._awaiting_hello.pop(stream)
            _drop_oldest(self._awaiting_proof, keep=_MOST_AWAITING_PROOF)
            deadline.reschedule(self._resources.loop.time() + self._proof_timeout)

        try:
            async with asyncio.timeout(self._handshaker.link_timeout) as deadline:
                identity, purpose = await self._handshaker.as_acceptor(
                    stream, on_hello, self._lanes.has_room
                )
        except (OSError, HandshakeError) as error:
            logger.debug("dropped a connection during its handshake: %r", error)
            return
        del self._awaiting_proof[stream]
        self._admitted.add(stream)
        self._on_peer(stream, identity, purpose)

    def _clean_up(self, stream: ByteStream, task: asyncio.Task[None]) -> None:
        self._awaiting_hello.pop(stream, None)
        self._awaiting_proof.pop(stream, None)
        if stream in self._admitted:
            self._admitted.remove(stream)
        else:
            stream.close()


def _drop_oldest(handshakes: dict[ByteStream, asyncio.Task[None]], keep: int) -> None:
    while len(handshakes) > keep:
        handshakes.pop(next(iter(handshakes))).cancel()
