"""The router as one group sees it: ranks for addresses, and names that no other group uses."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from kungfu.collective._errors import PeerLostError
from kungfu.native import KungFuError
from kungfu.transport import Kind, PeerGoneError, Router

ControlHandler = Callable[[int, bytes], object]

_RANK_BYTES = 4


class Links:
    """Nothing here times out: the callers set the deadlines."""

    def __init__(self, router: Router, addresses: Sequence[str], rank: int, prefix: str) -> None:
        self._router, self._addresses = router, tuple(addresses)
        self.rank, self.size = rank, len(addresses)
        # Of fixed length, so that no choice of names can make two groups collide.
        self._prefix = hashlib.blake2b(prefix.encode(), digest_size=8).hexdigest()

    async def send(self, rank: int, name: str, data: Any, kind: Kind = Kind.PEER_TO_PEER) -> None:
        address = self._addresses[rank]
        try:
            await self._router.send(address, self._prefix + name, data, kind=kind, timeout=math.inf)
        except PeerGoneError as error:
            raise _lost(rank, error) from error

    async def recv(self, rank: int, name: str, into: Any = None) -> bytes | memoryview:
        address = self._addresses[rank]
        try:
            return await self._router.recv(
                address, self._prefix + name, into=into, timeout=math.inf
            )
        except PeerGoneError as error:
            raise _lost(rank, error) from error

    async def ping(self, rank: int) -> float:
        try:
            return await self._router.ping(self._addresses[rank], timeout=math.inf)
        except PeerGoneError as error:
            raise _lost(rank, error) from error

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


def _lost(rank: int, error: PeerGoneError) -> PeerLostError:
    return PeerLostError(f"lost rank {rank}: {error}", [rank])
