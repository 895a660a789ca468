"""A small HTTP server on the caller's loop, over h11: one request to a connection.

A client has a deadline and a size limit.
"""

import asyncio
import http
import socket
from collections.abc import Awaitable, Callable
from typing import NamedTuple
from urllib.parse import unquote

import h11

from kungfu.cluster.network._server import SocketServer

__all__ = ["HttpRequest", "HttpResponse", "HttpServer"]


class HttpResponse(NamedTuple):
    status: int
    body: bytes = b""
    content_type: str = "text/plain; charset=utf-8"
    headers: tuple[tuple[str, str], ...] = ()
    then: Callable[[], None] | None = None
    """Called once the response is on its way."""


class HttpRequest:
    """A connection's one request. The names in `headers` are in lower case."""

    method = ""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._loop = asyncio.get_running_loop()
        self._protocol = h11.Connection(h11.SERVER)

    async def read_head(self) -> None:
        head = await self._next_event()
        if not isinstance(head, h11.Request):
            raise EOFError
        self.method, self.headers = head.method.decode(), dict(head.headers)
        self.path = unquote(head.target.partition(b"?")[0])

    async def respond(self, response: HttpResponse) -> None:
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
        body = b"" if self.method == "HEAD" else response.body
        try:
            await self._loop.sock_sendall(self._socket, self._protocol.send(head) + body)
        finally:
            if response.then is not None:
                response.then()
        self._socket.shutdown(socket.SHUT_WR)
        # Closing with unread input would reset the connection, and lose the response.
        while await self._loop.sock_recv(self._socket, 1 << 16):
            await asyncio.sleep(0)

    async def read(self, limit: int) -> bytes | None:
        """The body, or None if it has more than `limit` bytes."""
        if int(self.headers.get(b"content-length", 0)) > limit:
            return None
        if self._protocol.they_are_waiting_for_100_continue:
            go_on = h11.InformationalResponse(status_code=100, headers=[], reason="Continue")
            await self._loop.sock_sendall(self._socket, self._protocol.send(go_on))
        body = bytearray()
        while isinstance(event := await self._next_event(), h11.Data):
            body += event.data
            if len(body) > limit:
                return None
        return bytes(body)

    async def _next_event(self) -> object:
        while (event := self._protocol.next_event()) is h11.NEED_DATA:
            await asyncio.sleep(0)  # Reading does not yield while there is input.
            self._protocol.receive_data(await self._loop.sock_recv(self._socket, 1 << 14))
        return event


class HttpServer(SocketServer):
    """Answers each request with what the coroutine `answer` returns."""

    scheme = "http"
    client_timeout = 10.0

    def __init__(
        self, host: str, port: int, answer: Callable[[HttpRequest], Awaitable[HttpResponse]]
    ) -> None:
        super().__init__(host, port)
        self._answer = answer

    async def serve_client(self, connection: socket.socket) -> None:
        request = HttpRequest(connection)
        async with asyncio.timeout(self.client_timeout):
            try:
                await request.read_head()
                response = await self._answer(request)
            except h11.RemoteProtocolError as error:
                text = f"That is not valid HTTP: {str(error)[:200]}\n"
                response = HttpResponse(error.error_status_hint, text.encode())
            await request.respond(response)
