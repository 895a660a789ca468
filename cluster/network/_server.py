"""The listening and accepting that the store's server and the HTTP server share."""

import asyncio
import errno
import logging
import os
import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence

from kungfu.transport import join_address
from kungfu.transport.addresses import family_of, resolve
from kungfu.transport.connections import replace_with_null

logger = logging.getLogger("kungfu")


class SocketServer(ABC):
    """Serves each connection with a task of its own, on the caller's loop.

    A client is anonymous until `mark_authenticated`. If too many are, the oldest is dropped, so
    that clients that say nothing cannot keep out the rest.
    """

    most_anonymous_clients = 256
    scheme = "tcp"
    path = ""

    def __init__(self, host: str, port: int) -> None:
        self.host = host.strip("[]")
        self.port = port
        self.listeners: list[socket.socket] = []
        self._acceptors: list[asyncio.Task[None]] = []
        self._clients: dict[asyncio.Task[None], socket.socket] = {}
        # A dictionary for its order.
        self._anonymous: dict[asyncio.Task[None], None] = {}

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.address}{self.path}"

    @abstractmethod
    async def serve_client(self, connection: socket.socket) -> None:
        """Talks on a non-blocking socket, which is closed afterwards."""

    async def start(self) -> None:
        """Accepts on `listeners`, or if there are none at `host`. Raises as `listen_on_tcp`."""
        if not self.listeners:
            self.listeners = listen_on_tcp([self.host], self.port, socket.AF_UNSPEC)
            self.port = self.listeners[0].getsockname()[1]
        self._acceptors = [asyncio.create_task(self._accept(each)) for each in self.listeners]

    async def close(self) -> None:
        tasks = [*self._acceptors, *self._clients]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for listener in self.listeners:
            listener.close()
        self.listeners, self._acceptors = [], []

    def abandon_after_fork(self) -> None:
        """Lets go of the sockets, so that a child which outlives us does not keep the port."""
        replace_with_null(each.fileno() for each in (*self.listeners, *self._clients.values()))

    def mark_authenticated(self) -> None:
        """Keeps the client of the current task from being dropped."""
        if task := asyncio.current_task():
            self._anonymous.pop(task, None)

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
                    logger.warning("A KungFu server is out of descriptors: raise `ulimit -n`.")
                self._drop_oldest_anonymous()
                await asyncio.sleep(0.05)
                continue
            if len(self._anonymous) >= self.most_anonymous_clients:
                self._drop_oldest_anonymous()
            task = asyncio.create_task(self._run_client(connection))
            self._clients[task] = connection
            self._anonymous[task] = None
            task.add_done_callback(self._forget)
            # Accepting does not yield while there is a backlog, and clients must be served.
            await asyncio.sleep(0)

    async def _run_client(self, connection: socket.socket) -> None:
        try:
            connection.setblocking(False)
            if connection.family != socket.AF_UNIX:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                # A client that gave up on this connection in an outage could not tell us.
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            await self.serve_client(connection)
        except (OSError, EOFError) as error:
            logger.debug("%s dropped a connection: %r", type(self).__name__, error)

    def _drop_oldest_anonymous(self) -> None:
        if oldest := next(iter(self._anonymous), None):
            del self._anonymous[oldest]
            oldest.cancel()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._anonymous.pop(task, None)
        self._clients.pop(task).close()


def listen_on_tcp(hosts: Sequence[str], port: int, family: int) -> list[socket.socket]:
    """Listens on one port at each address of `hosts` that belongs to this machine.

    Raises `socket.gaierror` for an unknown name, and EADDRNOTAVAIL if no address is ours.
    """
    listeners: list[socket.socket] = []
    for ip in dict.fromkeys(each for host in hosts for each in resolve(host, family)):
        try:
            listeners.append(
                socket.create_server((ip, port), family=family_of(ip), backlog=socket.SOMAXCONN)
            )
        except OSError as error:
            if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                continue
            for listener in listeners:
                listener.close()
            # Without the address that `create_server` appends, since callers name it.
            raise OSError(error.errno, os.strerror(error.errno or 0)) from None
        port = listeners[0].getsockname()[1]
    if not listeners:
        raise OSError(errno.EADDRNOTAVAIL, "that is not an address of this machine")
    return listeners
