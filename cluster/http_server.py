"""A small HTTP server on the caller's loop, over h11: one request to a connection.

A client has a deadline and a size limit. In a crowd the oldest connection is dropped, so that
clients that say nothing cannot keep out those that do.
"""

import asyncio
import contextlib
import http
import socket
from collections.abc import Awaitable, Callable
from typing import NamedTuple
from urllib.parse import unquote

import h11

from kungfu.cluster.stores._store import replace_with_null
from kungfu.transport import join_address
from kungfu.transport.addresses import family_of, is_local, resolve

__all__ = ["HttpServer", "Request", "Response"]


_DEADLINE = 10.0
_MOST_CONNECTIONS = 256


class Request(NamedTuple):
    method: str
    path: str
    headers: dict[bytes, bytes]
    """Names are in lower case."""
    read: Callable[[int], Awaitable[bytes | None]]
    """Returns the body, or None if it has more bytes than the given limit."""


class Response(NamedTuple):
    status: int
    body: bytes = b""
    content_type: str = "text/plain; charset=utf-8"
    headers: tuple[tuple[str, str], ...] = ()
    then: Callable[[], None] | None = None
    """Called once the response is on its way."""


class HttpServer:
    def __init__(
        self, host: str, port: int, answer: Callable[[Request], Awaitable[Response]]
    ) -> None:
        self.host = host.strip("[]")
        self.port = port
        self._answer = answer
        self._servers: list[asyncio.Server] = []
        self._listeners: list[int] = []
        # A dictionary for its order.
        self._clients: dict[asyncio.Task[None], None] = {}

    @property
    def url(self) -> str:
        return f"http://{join_address(self.host, self.port)}"

    async def start(self) -> None:
        """Binds those addresses of `host` that are this machine's, and no others."""
        addresses = [
            address
            for address in resolve(self.host)
            if is_local(address) or address in ("0.0.0.0", "::")
        ]
        if not addresses:
            raise OSError("that is not an address of this machine")
        try:
            for address in addresses:
                listener = socket.create_server((address, self.port), family=family_of(address))
                self.port = listener.getsockname()[1]
                self._listeners.append(listener.fileno())
                server = await asyncio.start_server(self._accept, sock=listener, backlog=1024)
                self._servers.append(server)
        except OSError:
            await self.close()
            raise

    async def close(self) -> None:
        self._listeners.clear()
        while self._servers:
            self._servers.pop().close()
        for task in self._clients:
            task.cancel()
        await asyncio.gather(*self._clients, return_exceptions=True)

    def abandon_after_fork(self) -> None:
        """So that a child which outlives us does not keep the port."""
        replace_with_null(self._listeners)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            self._clients.pop(task, None)
            writer.transport.abort()

        if len(self._clients) >= _MOST_CONNECTIONS:
            oldest = next(iter(self._clients))
            del self._clients[oldest]
            oldest.cancel()
        task = asyncio.create_task(self._attend(_Exchange(reader, writer)))
        self._clients[task] = None
        task.add_done_callback(forget)

    async def _attend(self, exchange: "_Exchange") -> None:
        with contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(_DEADLINE):
                try:
                    response = await self._answer(await exchange.receive())
                except h11.RemoteProtocolError as error:
                    text = f"That is not valid HTTP: {str(error)[:200]}\n"
                    response = Response(error.error_status_hint, text.encode())
                await exchange.respond(response)


class _Exchange:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._protocol = h11.Connection(h11.SERVER)
        self._method = ""
        self._length = 0

    async def receive(self) -> Request:
        head = await self._next_event()
        if not isinstance(head, h11.Request):
            raise EOFError
        headers = dict(head.headers)
        self._method = head.method.decode()
        self._length = int(headers.get(b"content-length", 0))
        path = unquote(head.target.partition(b"?")[0])
        return Request(self._method, path, headers, self._read_body)

    async def respond(self, response: Response) -> None:
        headers = [
            ("Content-Type", response.content_type),
            ("Content-Length", str(len(response.body))),
            ("Cache-Control", "no-store"),
            ("X-Content-Type-Options", "nosniff"),
            ("Connection", "close"),
            *response.headers,
        ]
        reason = http.HTTPStatus(response.status).phrase
        head = h11.Response(status_code=response.status, headers=headers, reason=reason)
        body = b"" if self._method == "HEAD" else response.body
        self._writer.write(self._protocol.send(head) + body)
        if response.then is not None:
            response.then()
        self._writer.write_eof()
        # Closing with unread input would reset the connection, and lose the response.
        while await self._reader.read(1 << 16):
            await asyncio.sleep(0)
        self._writer.close()
        await self._writer.wait_closed()

    async def _read_body(self, limit: int) -> bytes | None:
        if self._length > limit:
            return None
        if self._protocol.they_are_waiting_for_100_continue:
            go_on = h11.InformationalResponse(status_code=100, headers=[], reason="Continue")
            self._writer.write(self._protocol.send(go_on))
        body = bytearray()
        while isinstance(event := await self._next_event(), h11.Data):
            body += event.data
            if len(body) > limit:
                return None
        return bytes(body)

    async def _next_event(self) -> object:
        while (event := self._protocol.next_event()) is h11.NEED_DATA:
            await asyncio.sleep(0)  # Reading does not yield while there is input.
            self._protocol.receive_data(await self._reader.read(1 << 14))
        return event
