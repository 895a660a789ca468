"""One end of a connection for awaited messages or calls: the `Router`, and asyncio streams."""

import asyncio
import struct
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

from kungfu.transport import Router, join_address, split_address

_LENGTH = struct.Struct("<Q")
# At the default of 64 KiB, a reader pauses its socket again and again within a large message.
_READ_LIMIT = 64 << 20


class Endpoint:
    """Each library has a subclass, whose four calls are ready once it has connected."""

    version: str
    send: Callable[[bytes | memoryview], Awaitable[object]]
    send_large: Callable[[bytes | memoryview], Awaitable[object]]
    recv: Callable[[], Awaitable[Any]]
    # Returns the message, which may or may not lie in the buffer that it is offered.
    recv_large: Callable[[memoryview], Awaitable[Any]]

    async def listen(self, host: str) -> str:
        """Returns the address that the other rank is to dial."""
        raise NotImplementedError

    async def connect(self, peer: str, is_client: bool) -> None:
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError


class RouterEndpoint(Endpoint):
    version = f"KungFu {version('kungfu-collective')}"

    async def listen(self, host: str) -> str:
        self._router = Router(join_address(host, 0))
        await self._router.start()
        return self._router.address

    async def connect(self, peer: str, is_client: bool) -> None:
        router = self._router
        self.send = self.send_large = partial(router.send, peer, "bench")
        self.recv = partial(router.recv, peer, "bench")
        self.recv_large = lambda out: router.recv(peer, "bench", into=out)

    async def close(self) -> None:
        await self._router.close()


class StreamEndpoint(Endpoint):
    """Messages with a length in front. uvloop sets TCP_NODELAY itself."""

    version = f"uvloop {version('uvloop')}"

    async def listen(self, host: str) -> str:
        self._accepted = asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]]()
        self._server = await asyncio.start_server(
            lambda *stream: self._accepted.put_nowait(stream), host, 0, limit=_READ_LIMIT
        )
        return join_address(*self._server.sockets[0].getsockname()[:2])

    async def connect(self, peer: str, is_client: bool) -> None:
        if is_client:
            reader, writer = await asyncio.open_connection(*split_address(peer), limit=_READ_LIMIT)
        else:
            reader, writer = await self._accepted.get()
        self._server.close()
        self._writer = writer

        async def send(message: bytes | memoryview) -> None:
            writer.writelines((_LENGTH.pack(len(message)), message))
            await writer.drain()

        async def recv(out: object = None) -> bytes:
            (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
            return await reader.readexactly(length)

        self.send = self.send_large = send
        self.recv = self.recv_large = recv

    async def close(self) -> None:
        self._writer.close()
        await self._writer.wait_closed()


class CallEndpoint(StreamEndpoint):
    """Its handler keeps each request, and returns the next reply. The stream is for barriers."""

    call: Callable[[bytes | memoryview], Awaitable[Any]]
    requests: list[Any]
    replies: Iterator[bytes | memoryview]

    async def serve(self, host: str) -> str:
        """Returns the address that the other rank is to call."""
        raise NotImplementedError

    def dial(self, peer: str) -> None:
        raise NotImplementedError

    async def listen(self, host: str) -> str:
        return f"{await super().listen(host)} {await self.serve(host)}"

    async def connect(self, peer: str, is_client: bool) -> None:
        stream, server = peer.split()
        await super().connect(stream, is_client)
        self.dial(server)


class RouterCallEndpoint(CallEndpoint):
    version = RouterEndpoint.version

    def _answer(self, peer: str, data: bytes) -> object:
        self.requests.append(data)
        return next(self.replies)

    async def serve(self, host: str) -> str:
        self._router = Router(join_address(host, 0))
        self._router.serve("bench", self._answer)
        await self._router.start()
        return self._router.address

    def dial(self, peer: str) -> None:
        self.call = partial(self._router.call, peer, "bench")

    async def close(self) -> None:
        await self._router.close()
        await super().close()


class AsyncRouterCallEndpoint(RouterCallEndpoint):
    async def _answer(self, peer: str, data: bytes) -> object:
        self.requests.append(data)
        return next(self.replies)
