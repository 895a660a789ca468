"""The router as one group sees it: ranks for addresses, and names that no other group uses."""

import asyncio
import hashlib
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from kungfu.collective._errors import PeerLostError
from kungfu.collective.p2p._open_calls import OpenPeerCalls
from kungfu.native import KungFuError
from kungfu.transport import Kind, PeerGoneError, Router

ControlHandler = Callable[[int, bytes], object]
T = TypeVar("T")

_RANK_BYTES = 4


class GroupRouter:
    """Sends and receives bytes by rank, within the deadline of the call that is running."""

    def __init__(
        self,
        router: Router,
        addresses: Sequence[str],
        rank: int,
        prefix: str,
        open_calls: OpenPeerCalls,
    ) -> None:
        self._router, self._addresses, self._open_calls = router, tuple(addresses), open_calls
        self.rank, self.size = rank, len(addresses)
        # Of fixed length, so that no choice of names can make two groups collide.
        self._prefix = hashlib.blake2b(prefix.encode(), digest_size=8).hexdigest()

    async def send(self, rank: int, name: str, data: Any, kind: Kind = Kind.PEER_TO_PEER) -> None:
        await self._call(self._router.send, rank, self._prefix + name, data, kind=kind)

    async def recv(self, rank: int, name: str, into: Any = None) -> bytes | memoryview:
        return await self._call(self._router.recv, rank, self._prefix + name, into=into)

    async def ping(self, rank: int) -> float:
        return await self._call(self._router.ping, rank)

    async def send_control(self, rank: int, name: str, data: bytes) -> None:
        # Our rank goes along, since the group may spell our address otherwise than the router.
        await self.send(rank, name, self.rank.to_bytes(_RANK_BYTES) + data, Kind.CONTROL)

    def on_control(self, name: str, handler: ControlHandler | None) -> None:
        if handler is None:
            self._router.on_control(self._prefix + name, None)
            return

        def with_rank(peer: str, data: bytes) -> object:
            rank = int.from_bytes(data[:_RANK_BYTES])
            if len(data) < _RANK_BYTES or rank >= self.size:
                raise KungFuError(f"{peer} is not a rank of this group")
            return handler(rank, data[_RANK_BYTES:])

        self._router.on_control(self._prefix + name, with_rank)

    async def _call(
        self, method: Callable[..., Awaitable[T]], rank: int, *arguments: Any, **options: Any
    ) -> T:
        # Background work belongs to no call. It lasts until its peer is lost or we close.
        call = self._open_calls.calls.get(asyncio.current_task())
        seconds = math.inf
        if call is not None:
            seconds, call.is_in_router = call.timer.time_left, True
        try:
            return await method(self._addresses[rank], *arguments, timeout=seconds, **options)
        except PeerGoneError as error:
            raise PeerLostError(f"lost rank {rank}: {error}", [rank]) from error
        finally:
            if call is not None:
                call.is_in_router = False
