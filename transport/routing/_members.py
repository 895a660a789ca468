"""The peers of one group, which stay the routers that formed it."""

from collections.abc import Sequence
from time import monotonic

from kungfu.transport.addresses import normalise
from kungfu.transport.routing._peer_table import PeerTable
from kungfu.transport.routing._peers import Peer


class Members:
    """A lost member stays lost, whoever comes to its address, and none of its messages is dropped.

    It is made and closed on the router's loop. Peers are looked up only when they are needed.
    """

    def __init__(self, table: PeerTable, addresses: Sequence[str]) -> None:
        self._table, self._addresses = table, [normalise(each) for each in addresses]
        self._peers: dict[str, Peer | None] = dict.fromkeys(self._addresses)
        self.formed_at = monotonic()
        table.groups.append(self)

    def __contains__(self, address: str) -> bool:
        return address in self._peers

    def get(self, rank: int) -> Peer:
        """For any thread."""
        if (peer := self._peers[address := self._addresses[rank]]) is None:
            if self._has_left_before(peer := self._table.get(address)):
                peer = self._table.renew(address)
            self._peers[address] = peer = self._peers[address] or peer
        return peer.real or peer

    def keep(self, address: str, peer: Peer) -> None:
        """Called before `address` leads to another peer."""
        if self._peers.get(address, peer) is None and not self._has_left_before(peer):
            self._peers[address] = peer

    def mark_lost(self, rank: int, reason: str) -> None:
        self.get(rank).mark_lost(reason)

    def close(self) -> None:
        self._table.remove_group(self)

    def _has_left_before(self, peer: Peer) -> bool:
        """Whether it is an earlier stay than the member's."""
        peer = peer.replaces or peer
        return peer.why_leaving is not None and peer.left_at < self.formed_at
