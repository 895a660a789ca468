"""Our own store's server. The launcher embeds it, or else rank 0 runs it on a thread."""

import asyncio
import errno
import hmac
import logging
import os
import socket
from collections.abc import Sequence
from typing import Any

from kungfu.cluster._errors import StoreError
from kungfu.cluster.hosts._network import Family
from kungfu.cluster.stores import _socket_protocol as protocol
from kungfu.cluster.stores._refusals import GRACE, REFUSED
from kungfu.transport import join_address
from kungfu.transport.addresses import family_of, resolve
from kungfu.transport.secret import default_secret

logger = logging.getLogger("kungfu")

# A member that is dropped for being this slow, or for being in too large a crowd, dials again.
_HANDSHAKE_TIMEOUT = 10.0
_MOST_UNPROVEN_CONNECTIONS = 256


class PortTakenError(StoreError):
    """Something else listens there."""


class ForeignAddressError(StoreError):
    """The address is not this machine's."""


class StoreServer:
    """Serves one job's keys from memory, at every address of `host` that is this machine's.

    An empty `secret` stands for the default one.
    Clients block, so one that shares the server's process must not run on the server's loop.
    """

    def __init__(self, host: str, port: int, *, job_id: str, secret: bytes = b"") -> None:
        self.host = host.strip("[]")
        self.port = port
        self._job_digest = protocol.job_digest(job_id)
        self._secret = secret or default_secret()
        self._values: dict[str, bytes] = {}
        self._watchers: dict[str, set[asyncio.Event]] = {}
        self._listeners: list[socket.socket] = []
        self._acceptors: list[asyncio.Task[None]] = []
        self._clients: dict[asyncio.Task[None], socket.socket] = {}
        # A dictionary for its order: the oldest is dropped first.
        self._unproven: dict[asyncio.Task[None], None] = {}

    @property
    def url(self) -> str:
        return f"tcp://{join_address(self.host, self.port)}"

    async def start(self) -> None:
        listeners = listen_on_tcp([self.host], self.port, socket.AF_UNSPEC)
        self.port = listeners[0].getsockname()[1]
        self._serve(listeners)

    async def close(self) -> None:
        tasks = [*self._acceptors, *self._clients]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for listener in self._listeners:
            listener.close()
        self._listeners, self._acceptors = [], []

    def _serve(self, listeners: list[socket.socket]) -> None:
        self._listeners = listeners
        self._acceptors = [asyncio.create_task(self._accept(each)) for each in listeners]

    def _descriptors(self) -> list[int]:
        return [each.fileno() for each in (*self._listeners, *self._clients.values())]

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        warned = False
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError as error:
                if error.errno == errno.EMFILE and not warned:
                    warned = True
                    logger.warning("The rendezvous store is out of descriptors: raise `ulimit -n`.")
                self._drop_oldest_unproven()
                await asyncio.sleep(0.05)
                continue
            if len(self._unproven) >= _MOST_UNPROVEN_CONNECTIONS:
                self._drop_oldest_unproven()
            task = asyncio.create_task(self._attend(connection))
            self._clients[task] = connection
            self._unproven[task] = None
            task.add_done_callback(self._forget)
            # Accepting does not yield while there is a backlog, and handshakes must go on.
            await asyncio.sleep(0)

    def _drop_oldest_unproven(self) -> None:
        if oldest := next(iter(self._unproven), None):
            del self._unproven[oldest]
            oldest.cancel()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._unproven.pop(task, None)
        self._clients.pop(task).close()

    async def _attend(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            connection.setblocking(False)
            if connection.family != socket.AF_UNIX:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.timeout(_HANDSHAKE_TIMEOUT):
                if not await self._admit(connection):
                    return
            if task := asyncio.current_task():
                self._unproven.pop(task, None)
            while True:
                (length,) = protocol.LENGTH.unpack(await _read(connection, protocol.LENGTH.size))
                if length > protocol.LARGEST_MESSAGE:
                    return
                reply = await self._answer(protocol.unpack(await _read(connection, length)))
                await loop.sock_sendall(connection, protocol.pack(reply))
        except (OSError, EOFError, ValueError, TypeError) as error:
            logger.debug("The rendezvous store dropped a connection: %r", error)

    async def _admit(self, connection: socket.socket) -> bool:
        send = asyncio.get_running_loop().sock_sendall
        if protocol.is_other_user(connection):
            return False
        if await _read(connection, len(protocol.MAGIC)) != protocol.MAGIC:
            return False
        hello = await _read(connection, protocol.CHALLENGE_SIZE + protocol.DIGEST_SIZE)
        challenge = os.urandom(protocol.CHALLENGE_SIZE)
        if not hello.endswith(self._job_digest):
            await send(connection, protocol.MAGIC + protocol.OTHER_JOB + challenge)
            return False
        await send(connection, protocol.MAGIC + protocol.ACCEPTED + challenge)
        transcript = hello + challenge
        proof = await _read(connection, protocol.DIGEST_SIZE)
        if not hmac.compare_digest(proof, protocol.prove(self._secret, b"client", transcript)):
            self._report_refusal()
            await send(connection, protocol.OTHER_SECRET + bytes(protocol.DIGEST_SIZE))
            return False
        proof = protocol.prove(self._secret, b"server", transcript)
        await send(connection, protocol.ACCEPTED + proof)
        return True

    def _report_refusal(self) -> None:
        """Only for a moment, so that it is not held against a job that meets here later."""
        if REFUSED not in self._values:
            self._write(REFUSED, b"1")
            asyncio.get_running_loop().call_later(GRACE, self._write, REFUSED, None)

    async def _answer(self, request: Any) -> Any:
        match request:
            case ["get", list(keys)]:
                return [self._values.get(key) for key in keys]
            case ["set", str(key), bytes() | None as value]:
                return self._write(key, value)
            case ["swap", str(key), bytes() | None as expected, bytes(value)]:
                return self._values.get(key) == expected and self._write(key, value)
            case ["wait", dict(known), float(timeout)]:
                return await self._wait(known, timeout)
        raise ValueError("unknown request")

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


async def _read(connection: socket.socket, size: int) -> bytes:
    loop = asyncio.get_running_loop()
    data = bytearray()
    while len(data) < size:
        piece = await loop.sock_recv(connection, min(size - len(data), 1 << 18))
        if not piece:
            raise EOFError
        data += piece
    return bytes(data)


def listen_on_tcp(hosts: Sequence[str], port: int, family: Family) -> list[socket.socket]:
    """Listens on one port at each address of `hosts` that belongs to this machine."""
    try:
        addresses = dict.fromkeys(each for host in hosts for each in resolve(host, family))
    except OSError as error:
        raise ForeignAddressError(
            f"Cannot serve the rendezvous store at {hosts[0]}: {error.strerror}."
        ) from error
    listeners: list[socket.socket] = []
    for address in addresses:
        try:
            listeners.append(
                socket.create_server(
                    (address, port), family=family_of(address), backlog=socket.SOMAXCONN
                )
            )
        except OSError as error:
            if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                continue
            for listener in listeners:
                listener.close()
            subject = f"Cannot serve the rendezvous store at {join_address(address, port)}"
            if error.errno == errno.EADDRINUSE:
                raise PortTakenError(f"{subject}: port {port} is already in use.") from error
            raise StoreError(f"{subject}: {os.strerror(error.errno or 0)}.") from error
        port = listeners[0].getsockname()[1]
    if not listeners:
        raise ForeignAddressError(
            f"Cannot serve the rendezvous store at {hosts[0]}: not an address of this machine."
        )
    return listeners


def listen_on_unix(name: str) -> list[socket.socket]:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(protocol.abstract_address(name))
    except OSError as error:
        listener.close()
        raise PortTakenError(
            f"Cannot serve the rendezvous store at unix://{name}: {error.strerror}."
        ) from error
    listener.listen(socket.SOMAXCONN)
    return [listener]
