"""Our own store's server. The launcher embeds it, or else rank 0 runs it on a thread."""

import asyncio
import errno
import logging
import os
import selectors
import socket
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from kungfu.cluster._errors import StoreError
from kungfu.cluster.network._server import SocketServer, listen_on_tcp
from kungfu.cluster.network._sockets import is_other_user
from kungfu.cluster.stores import _socket_protocol as protocol
from kungfu.cluster.stores._refusals import REFUSED, RefusalMonitor
from kungfu.cluster.stores._url import StoreUrl
from kungfu.transport import HandshakeError
from kungfu.transport.addresses import is_loopback, resolve
from kungfu.transport.protocol import ForeignProtocolError, Handshake
from kungfu.transport.secret import default_secret
from kungfu.transport.timers import Deadline

logger = logging.getLogger("kungfu")

# Several for each rank of the largest job.
_CLIENTS_REMEMBERED = 1 << 16


class PortTakenError(StoreError):
    """Something else listens there."""


class ForeignAddressError(StoreError):
    """The address is not this machine's."""


class StoreServer(SocketServer):
    """Serves one job's keys from memory, at every address of `host` that is this machine's.

    An empty `secret` stands for the default one.
    Clients block, so one that shares the server's process must not run on the server's loop.
    """

    def __init__(self, host: str, port: int, *, job_id: str, secret: bytes = b"") -> None:
        super().__init__(host, port)
        self._job_digest = protocol.job_digest(job_id)
        self._secret = secret or default_secret()
        self._id = os.urandom(16)
        # For each client, the number of its last write and the reply. The latest writer is last.
        self._last_writes: OrderedDict[bytes, tuple[int, bool]] = OrderedDict()
        self._values: dict[str, bytes] = {}
        self._recent_refusal = Deadline(0)
        self._watchers: dict[str, set[asyncio.Event]] = {}

    async def start(self) -> None:
        with _explaining_listen_errors(self.address, self.port):
            await super().start()

    async def serve_client(self, connection: socket.socket) -> None:
        # A member that is dropped for being this slow dials again.
        async with asyncio.timeout(10):
            if (client := await self._admit(connection)) is None:
                return
        self.mark_authenticated()
        send = asyncio.get_running_loop().sock_sendall
        try:
            while True:
                header = await _read(connection, protocol.HEADER.size)
                if (length := protocol.body_length(header)) > protocol.LARGEST_MESSAGE:
                    return
                request = protocol.unpack(header, await _read(connection, length))
                reply = await self._answer(client, request)
                await send(connection, protocol.pack(reply))
        except (ValueError, TypeError) as error:
            logger.debug("The rendezvous store dropped a connection: %r", error)

    async def _admit(self, connection: socket.socket) -> bytes | None:
        """Runs the handshake, and returns the client's id if it is a member of our job."""
        if is_other_user(connection):
            return None
        send = asyncio.get_running_loop().sock_sendall
        handshake = Handshake(self._job_digest, protocol.HANDSHAKE)
        is_our_job = False
        try:
            await _read_record(connection, handshake)
            await send(connection, handshake.write(nonce=os.urandom(16)))
            is_our_job, handshake.secret = True, self._secret
            proof = await _read_record(connection, handshake)
        except ForeignProtocolError:
            return None
        except HandshakeError:
            if is_our_job:
                self._report_refusal()
            # The client knows from the step and from our protocol version what differs.
            await send(connection, handshake.refuse(""))
            return None
        await send(connection, handshake.write(id=self._id))
        return bytes(proof["id"])

    def _report_refusal(self) -> None:
        """Writes `REFUSED`, but briefly, so that it is not held against a later job."""
        # One refusal may be a proof that was damaged in flight. A wrong secret is tried twice.
        is_repeated = self._recent_refusal.time_left > 0
        self._recent_refusal = Deadline(RefusalMonitor.grace)
        if is_repeated and REFUSED not in self._values:
            self._write(REFUSED, b"1")
            asyncio.get_running_loop().call_later(RefusalMonitor.grace, self._write, REFUSED, None)

    async def _answer(self, client: bytes, request: Any) -> Any:
        match request:
            case [int(), "get", list(keys)]:
                return [self._values.get(key) for key in keys]
            case [int(number), "set", str(key), bytes() | None as value]:
                return self._write_once(client, number, key, self._values.get(key), value)
            case [int(number), "swap", str(key), bytes() | None as expected, bytes(value)]:
                return self._write_once(client, number, key, expected, value)
            case [int(), "wait", dict(known), float(timeout)]:
                return await self._wait(known, timeout)
        raise ValueError("unknown request")

    def _write_once(
        self, client: bytes, number: int, key: str, expected: bytes | None, value: bytes | None
    ) -> bool:
        """Does not apply a write that is sent again, or that comes late on an old connection."""
        last, reply = self._last_writes.pop(client, (-1, False))
        if number > last:
            last, reply = number, self._values.get(key) == expected and self._write(key, value)
        self._last_writes[client] = last, reply
        if len(self._last_writes) > _CLIENTS_REMEMBERED:
            self._last_writes.popitem(last=False)
        return reply

    def _write(self, key: str, value: bytes | None) -> bool:
        if value is None:
            self._values.pop(key, None)
        else:
            self._values[key] = value
        for watcher in self._watchers.get(key, ()):
            watcher.set()
        return True

    async def _wait(
        self, known: dict[str, bytes | None], timeout: float
    ) -> dict[str, bytes | None]:
        def changes() -> dict[str, bytes | None]:
            current = ((key, self._values.get(key)) for key in known)
            return {key: value for key, value in current if value != known[key]}

        written = asyncio.Event()
        for key in known:
            self._watchers.setdefault(key, set()).add(written)
        try:
            async with asyncio.timeout(timeout):
                while not (changed := changes()):
                    await written.wait()
                    written.clear()
                return changed
        except TimeoutError:
            return changes()
        finally:
            for key in known:
                self._watchers[key].discard(written)
                if not self._watchers[key]:
                    del self._watchers[key]


class StoreServerThread:
    """Runs a `StoreServer` on a thread. Raises as `StoreServer.start` does."""

    def __init__(
        self, url: StoreUrl, job_id: str, secret: bytes, own_host: str, family: int
    ) -> None:
        self._server = StoreServer(url.host, url.port, job_id=job_id, secret=secret)
        with _explaining_listen_errors(str(url), url.port):
            self._server.listeners = _listen(url, own_host, family)
        self._has_loop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kungfu-store", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self._has_loop.wait(5):
            self._loop.call_soon_threadsafe(self._stop.set_result, None)
        self._thread.join(5)

    def abandon_after_fork(self) -> None:
        self._server.abandon_after_fork()

    def _run(self) -> None:
        # Not epoll, whose state a forked child would share with us. Made here, since gevent's
        # selectors serve only the thread that made them.
        with closing(asyncio.SelectorEventLoop(selectors.PollSelector())) as loop:
            self._loop, self._stop = loop, loop.create_future()
            self._has_loop.set()
            loop.run_until_complete(self._server.start())
            loop.run_until_complete(self._stop)
            loop.run_until_complete(self._server.close())


async def _read_record(connection: socket.socket, handshake: Handshake) -> dict[str, Any]:
    while (fields := handshake.feed(await _read(connection, handshake.missing()))) is None:
        pass
    return fields


async def _read(connection: socket.socket, size: int) -> bytes:
    loop = asyncio.get_running_loop()
    data = bytearray()
    while len(data) < size:
        piece = await loop.sock_recv(connection, min(size - len(data), 1 << 18))
        if not piece:
            raise EOFError
        data += piece
    return bytes(data)


def _listen(url: StoreUrl, own_host: str, family: int) -> list[socket.socket]:
    if url.scheme == "unix":
        address = protocol.abstract_address(url.path)
        return [socket.create_server(address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)]
    hosts = [url.host]
    # Debian maps a machine's own name to 127.0.1.1, which is not what other hosts will dial.
    if not is_loopback(url.host) and all(map(is_loopback, resolve(url.host, family))):
        hosts.append(own_host)
    return listen_on_tcp(hosts, url.port, family)


@contextmanager
def _explaining_listen_errors(where: str, port: int) -> Iterator[None]:
    """Turns a failure to listen at `where` into the `StoreError` that fits its cause."""
    try:
        yield
    except OSError as error:
        subject = f"Cannot serve the rendezvous store at {where}"
        if error.errno == errno.EADDRINUSE:
            cause = f"port {port} is already in use" if port else error.strerror
            raise PortTakenError(f"{subject}: {cause}.") from error
        is_foreign = isinstance(error, socket.gaierror) or error.errno == errno.EADDRNOTAVAIL
        error_type = ForeignAddressError if is_foreign else StoreError
        raise error_type(f"{subject}: {error.strerror}.") from error
