"""Carries a remote host's connections to the launcher's store over the agent's own channel.

So the store listens only on loopback, and the launcher needs no address that the hosts can
reach: it may be a laptop behind NAT.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import selectors
import socket
from collections.abc import Callable

from kungfu.cli.agent._limits import explain_limit

# The store's handshake takes two answers. Until then, a connection may be a stranger's.
_HANDSHAKE_ANSWERS = 2
_HANDSHAKE_BYTES = 4096


class _RelayClient:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.unsent = bytearray()
        self.received = 0
        self.answers = 0
        self.closing = False


class StoreRelay:
    """Listens on loopback for the host's workers, in place of the store."""

    def __init__(
        self, loopback: str, selector: selectors.BaseSelector, send: Callable[..., None]
    ) -> None:
        self._selector = selector
        self._send = send
        self._numbers = itertools.count()
        self._clients: dict[int, _RelayClient] = {}
        family = socket.AF_INET6 if ":" in loopback else socket.AF_INET
        self._listener = socket.create_server((loopback, 0), family=family, backlog=1024)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def deliver(self, number: int, data: bytes) -> None:
        """Passes on what the store sent. No data means that it hung up."""
        if client := self._clients.get(number):
            client.unsent += data
            client.answers += 1
            client.closing = not data
            self._serve(number, selectors.EVENT_WRITE)

    def _accept(self, events: int) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._selector.unregister(self._listener)
                self._listener.close()  # Stopping the workers takes a descriptor.
                self._send("not_ready", reason=explain_limit(error), status=1)
            return
        with contextlib.suppress(OSError):
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            number = next(self._numbers)
            self._clients[number] = _RelayClient(connection)
            serve = functools.partial(self._serve, number)
            self._selector.register(connection, selectors.EVENT_READ, serve)
            self._send("relay_open", number=number)

    def _serve(self, number: int, events: int) -> None:
        client = self._clients.get(number)
        if client is None:
            return
        connection = client.connection
        try:
            if events & selectors.EVENT_READ:
                data = connection.recv(65536)
                client.received += len(data)
                unproven = client.answers < _HANDSHAKE_ANSWERS
                if not data or (unproven and client.received > _HANDSHAKE_BYTES):
                    return self._close(number)
                self._send("relay", data, number=number)
            if client.unsent:
                del client.unsent[: connection.send(client.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            return self._close(number)
        if client.closing and not client.unsent:
            return self._close(number)
        wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if client.unsent else 0)
        self._selector.modify(connection, wanted, self._selector.get_key(connection).data)

    def _close(self, number: int) -> None:
        connection = self._clients.pop(number).connection
        self._selector.unregister(connection)
        connection.close()
        self._send("relay", number=number)
