"""The unclaimed messages of peers that have left, and the limit on their memory."""

import logging

from kungfu.native import ffi, lib
from kungfu.transport.errors import PeerGoneError
from kungfu.transport.routing._peers import Peer

logger = logging.getLogger("kungfu")

_MOST_BYTES = 64 << 20
_BYTES_PER_PEER = 4096
_MOST_DROPS_REMEMBERED = 4096


class Leftovers:
    """Past the limit, the oldest peer's are dropped, and the next receive of each name raises."""

    def __init__(self) -> None:
        # By address, oldest first: the peers that may still have messages for us.
        self.peers: dict[str, list[Peer]] = {}
        # By the address to receive from, or None for any, and the kind and key: the sender.
        self.drops: dict[tuple[str | None, int, bytes], str] = {}
        self._sizes: dict[Peer, int] = {}
        self._total = 0

    def expect(self, peer: Peer) -> None:
        self.peers.setdefault(peer.address, []).append(peer)

    def count(self, peer: Peer, *, may_drop: bool) -> bool:
        """Looks at what a gone peer holds, and returns whether that is anything."""
        held = (load := lib.kf_peer_look(peer.native)).held_bytes
        self._total -= self._sizes.get(peer, 0)
        if load.unclaimed_bytes and may_drop:
            # A long link has more credit, which must not cost its peer what it has sent.
            size = min(load.unclaimed_bytes, lib.KF_CREDIT_WINDOW) + _BYTES_PER_PEER
            self._sizes[peer] = size
            self._total += size
        else:
            self._sizes.pop(peer, None)
        if not held and peer in (listed := self.peers.get(peer.address, [])):
            listed.remove(peer)
            if not listed:
                del self.peers[peer.address]
        while self._total > _MOST_BYTES:
            self._drop(next(iter(self._sizes)))
        return bool(held)

    def raise_for_drop(self, address: str | None, kind: int, key: bytes) -> None:
        if (sender := self.drops.pop((address, kind, key), None)) is not None:
            raise PeerGoneError(f"the messages {key.decode()!r} of {_explain(sender)}", sender)

    def _drop(self, peer: Peer) -> None:
        """The mailbox's notice then has the peer counted again."""
        self._total -= self._sizes.pop(peer)
        dropped, total = ffi.new("kf_notice *"), 0
        while count := lib.kf_peer_drop_messages(peer.native, dropped):
            total += count
            for address in (None, peer.address):
                key = address, dropped.wanted, ffi.unpack(dropped.key, dropped.key_size)
                self.drops[key] = peer.address
        while len(self.drops) > _MOST_DROPS_REMEMBERED:
            del self.drops[next(iter(self.drops))]
        if total:
            logger.warning("%d unclaimed messages of %s", total, _explain(peer.address))


def _explain(address: str) -> str:
    return (
        f"{address} were dropped, since peers that are gone had left over {_MOST_BYTES >> 20} MiB. "
        "Receive sooner, or have senders wait for an answer before they close."
    )
