"""Accepts connections, and bounds what unauthenticated ones can cost the members.

Every handshake has its own task, so a silent one delays nobody. The number of such tasks is
bounded by dropping the oldest. A member that is dropped by mistake dials again.
"""

import asyncio
import errno
import logging
import socket
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from select import POLLIN

from kungfu.native.limits import (
    OUT_OF_DESCRIPTORS,
    SHORTAGE_SECONDS,
    explain_errno,
    explain_shortage,
)
from kungfu.transport.addresses import (
    advertised,
    is_wildcard,
    loopback,
    split_address,
    tcp_endpoints,
    unix_endpoint,
)
from kungfu.transport.connections._handshaker import Handshaker, Identity, Purpose, Welcome
from kungfu.transport.connections._lanes import LaneAcceptor
from kungfu.transport.connections._link import Stream
from kungfu.transport.connections._link_table import LinkTable
from kungfu.transport.connections._resources import OwnedSocket
from kungfu.transport.connections._stream import ByteStream
from kungfu.transport.errors import HandshakeError, TransportError
from kungfu.transport.interfaces import outward_interfaces
from kungfu.transport.protocol import ProtocolVersionError
from kungfu.transport.timers import Deadline

logger = logging.getLogger("kungfu")

# Well under the usual limit of 1024 descriptors.
MOST_AWAITING_HELLO = 128
_MOST_AWAITING_PROOF = 4096
# Few enough that a member's hello is read before newer connections can push it out.
_ACCEPTS_PER_TURN = 16
_BACKLOG = 4096
# A rank may dial this long before we begin to wait for it.
_REFUSAL_KEPT_SECONDS = 10.0


class Listener:
    def __init__(
        self,
        links: LinkTable,
        handshaker: Handshaker,
        family: int,
        timeout: float,
        lanes: LaneAcceptor,
        on_peer: Callable[[Stream, Identity, Purpose], None],
    ) -> None:
        self._resources, self._links = links.resources, links
        self._handshaker, self._family = handshaker, family
        # A dialler that has sent a valid hello may just be busy, so it gets as long as a call.
        self._proof_timeout = max(timeout, handshaker.times.timeout)
        self._lanes, self._on_peer = lanes, on_peer
        self._sockets: list[OwnedSocket] = []
        # Oldest first.
        self._awaiting_hello: dict[ByteStream, asyncio.Task[None]] = {}
        self._awaiting_proof: dict[ByteStream, asyncio.Task[None]] = {}
        self._admitted: set[ByteStream] = set()
        self._only_resumes = False
        # Given up when no descriptor is left, so that a dialler can still be told why.
        self._spare: OwnedSocket | None = None
        self._shortage: Deadline | None = None
        # Members of our job that run another release: when each dialled, its address, and why not.
        self._refusals: deque[tuple[float, str, str]] = deque(maxlen=64)
        self._has_refused = asyncio.Event()

    async def bind(self, address: str, advertise: str | None) -> str:
        """Starts listening, and returns the address that peers dial."""
        try:
            tcp = await self._bind_tcp(address)
            self._spare = OwnedSocket(self._resources, socket.socket(tcp.socket.family))
            ip, port, *_ = tcp.socket.getsockname()
            hosts = [advertise]
            if advertise is None and is_wildcard(ip):
                family = tcp.socket.family
                hosts = [*list(outward_interfaces(family).values())[:1], loopback(family)]
            names = [advertised(address, host, port) for host in hosts]
            # First, so that a peer on this host that can reach the TCP port can reach these too.
            for name in names:
                self._bind_local(name)
            tcp.socket.listen(_BACKLOG)
        except OSError as error:
            host, port = split_address(address)
            hint = {
                errno.EADDRINUSE: f" Port {port} is taken: choose another, or 0 for any free one.",
                errno.EADDRNOTAVAIL: f" No interface of this machine has the address {host}.",
            }.get(error.errno or 0, "")
            is_shortage = error.errno in OUT_OF_DESCRIPTORS
            reason = explain_errno(error.errno or 0) if is_shortage else error.strerror or error
            raise TransportError(f"cannot listen on {address}: {reason}.{hint}") from error
        for listening in self._sockets:
            self._resume(listening)
        return names[0]

    async def raise_for_other_release(self, addresses: Collection[str]) -> None:
        since = time.monotonic() - _REFUSAL_KEPT_SECONDS
        while True:
            for when, address, reason in self._refusals:
                if address in addresses and when > since:
                    raise HandshakeError(f"cannot admit {address}: {reason}")
            self._has_refused.clear()
            await self._has_refused.wait()

    def admit_only_resumes(self) -> None:
        """For a router that is closing: its links may yet break before all is delivered."""
        self._only_resumes = True
        for listening in self._sockets:
            if listening.socket.family == socket.AF_UNIX or not self._links.open:
                listening.close()

    def close(self) -> None:
        for owned in filter(None, [*self._sockets, self._spare]):
            owned.close()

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
        for accepted in range(_ACCEPTS_PER_TURN):
            try:
                stream = ByteStream(self._resources, *listening.socket.accept())
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError as error:
                if accepted:  # It fails so even if nobody else is dialling.
                    return
                # Out of descriptors or memory. Take some back, and do not spin meanwhile.
                logger.debug("cannot accept a connection: %s", error)
                pause = 0.001 if len(self._awaiting_hello) > 1 else 0.1
                _drop_oldest(self._awaiting_hello, keep=(len(self._awaiting_hello) + 1) // 2)
                if error.errno in OUT_OF_DESCRIPTORS:
                    self._refuse_for_shortage(listening, error.errno)
                listening.watch(0)
                self._resources.loop.call_later(pause, self._resume, listening)
                return
            self._shortage = None
            self._begin_admitting(stream, None)
            _drop_oldest(self._awaiting_hello, keep=MOST_AWAITING_HELLO)

    def _begin_admitting(self, stream: ByteStream, refusal: str | None) -> asyncio.Task[None]:
        task = self._awaiting_hello[stream] = self._resources.spawn(self._admit(stream, refusal))
        # Not a `finally`: a task that is cancelled before it starts runs none of its code.
        task.add_done_callback(partial(self._clean_up, stream))
        return task

    def _refuse_for_shortage(self, listening: OwnedSocket, code: int) -> None:
        """Once a shortage has lasted, tells the next dialler of it, who would otherwise wait."""
        self._shortage = self._shortage or Deadline(SHORTAGE_SECONDS)
        if self._shortage.time_left or self._spare is None:
            return
        self._spare.close()

        def renew_spare(_: object = None) -> None:
            with suppress(OSError):
                if not listening.closed:
                    self._spare = OwnedSocket(
                        self._resources, socket.socket(listening.socket.family)
                    )

        try:
            stream = ByteStream(self._resources, *listening.socket.accept())
        except OSError:
            return renew_spare()
        self._begin_admitting(stream, explain_errno(code)).add_done_callback(renew_spare)

    async def _admit(self, stream: ByteStream, refusal: str | None) -> None:
        def on_hello() -> None:
            if refusal is not None:
                raise HandshakeError(refusal)
            self._awaiting_proof[stream] = self._awaiting_hello.pop(stream)
            _drop_oldest(self._awaiting_proof, keep=_MOST_AWAITING_PROOF)
            deadline.reschedule(self._resources.loop.time() + self._proof_timeout)

        try:
            async with asyncio.timeout(self._handshaker.times.timeout) as deadline:
                identity, purpose = await self._handshaker.as_acceptor(
                    stream, on_hello, self._answer
                )
            link = purpose.link and self._links.accept(stream, identity, purpose.link)
        except ProtocolVersionError as error:
            return self._note_other_release(error)
        except (OSError, HandshakeError) as error:
            if shortage := explain_shortage(error):
                logger.warning("%s dropped a connection: %s", self._handshaker.address, shortage)
            logger.debug("dropped a connection during its handshake: %r", error)
            return
        del self._awaiting_proof[stream]
        self._admitted.add(stream)
        if link or purpose.link is None:
            self._on_peer(link or stream, identity, purpose)

    def _note_other_release(self, error: ProtocolVersionError) -> None:
        match error.hello:
            case {"job": self._handshaker.job_id, "address": str(address)}:
                if all(address != other for _, other, _ in self._refusals):
                    logger.warning("%s refused %r: %s", self._handshaker.address, address, error)
                self._refusals.append((time.monotonic(), address, str(error)))
                self._has_refused.set()

    def _answer(self, identity: Identity, purpose: Purpose) -> Welcome:
        if purpose.link is not None and (welcome := self._links.answer(purpose.link)):
            return welcome
        has_room = purpose.lane is None or self._lanes.has_room(identity.address, purpose.lane)
        return Welcome(busy=self._only_resumes or not has_room)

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
