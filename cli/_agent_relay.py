"""Carries a remote host's connections to the launcher's store over the agent's own channel.

So the store listens only on loopback, and the launcher needs no address that the hosts can
reach: it may be a laptop behind NAT.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import selectors
import socket
from collections.abc import Callable


class Relay:
    def __init__(
        self, loopback: str, selector: selectors.BaseSelector, send: Callable[..., None]
    ) -> None:
        self._selector = selector
        self._send = send
        self._numbers = itertools.count()
        self._sockets: dict[int, socket.socket] = {}
        self._unsent: dict[int, bytearray] = {}
        self._closing: set[int] = set()
        family = socket.AF_INET6 if ":" in loopback else socket.AF_INET
        self._listener = socket.create_server((loopback, 0), family=family, backlog=1024)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def deliver(self, number: int, data: bytes) -> None:
        """Passes on what the store sent. No data means that it hung up."""
        if number in self._sockets:
            self._unsent[number] += data
            if not data:
                self._closing.add(number)
            self._serve(number, selectors.EVENT_WRITE)

    def _accept(self, events: int) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            number = next(self._numbers)
            self._sockets[number] = connection
            self._unsent[number] = bytearray()
            serve = functools.partial(self._serve, number)
            self._selector.register(connection, selectors.EVENT_READ, serve)
            self._send("relay_open", number=number)

    def _serve(self, number: int, events: int) -> None:
        if number not in self._sockets:
            return
        connection, unsent = self._sockets[number], self._unsent[number]
        try:
            if events & selectors.EVENT_READ:
                data = connection.recv(65536)
                if not data:
                    return self._close(number)
                self._send("relay", data, number=number)
            if unsent:
                del unsent[: connection.send(unsent)]
        except BlockingIOError:
            pass
        except OSError:
            return self._close(number)
        if number in self._closing and not unsent:
            return self._close(number)
        wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if unsent else 0)
        self._selector.modify(connection, wanted, self._selector.get_key(connection).data)

    def _close(self, number: int) -> None:
        connection = self._sockets.pop(number)
        del self._unsent[number]
        self._closing.discard(number)
        self._selector.unregister(connection)
        connection.close()
        self._send("relay", number=number)
