"""Finds the `Peer` that an address or a new connection belongs to.

Routers are told apart by their incarnation, since two behind NAT may give the same address. An
address leads to the last that gave it, or that answered there.
"""

from collections.abc import Callable
from itertools import count
from typing import Protocol

from kungfu.native import lib
from kungfu.transport.addresses import normalise, split_address
from kungfu.transport.connections._dialler import Dialler
from kungfu.transport.connections._handshaker import Identity
from kungfu.transport.connections._lanes import LaneAcceptor, OpenLane
from kungfu.transport.connections._link import Stream
from kungfu.transport.connections._link_table import LinkTable
from kungfu.transport.routing._leftovers import Leftovers
from kungfu.transport.routing._mailbox import Mailbox
from kungfu.transport.routing._peer_events import PeerEvents
from kungfu.transport.routing._peers import Peer, PeerAddress

# Of the peers with no connection and no messages. A server may see any number come and go.
_MOST_REMEMBERED = 256


class PeerGroup(Protocol):
    """Addresses whose peers must be neither forgotten nor replaced."""

    formed_at: float

    def __contains__(self, address: str) -> bool: ...
    def keep(self, address: str, peer: Peer) -> None: ...


class PeerTable:
    """Every peer by its address, and the parts of the router that peers share."""

    def __init__(
        self, links: LinkTable, dialler: Dialler, mailbox: Mailbox, lanes: LaneAcceptor
    ) -> None:
        self.resources, self._links = links.resources, links
        self.dialler, self.mailbox, self.lanes = dialler, mailbox, lanes
        self.events, self.leftovers = PeerEvents(self.resources), Leftovers()
        self.on_channel: Callable[[Peer, int], None] = lambda peer, kind: None
        self.on_gone: Callable[[Peer], None] = lambda peer: None
        self.groups: list[PeerGroup] = []
        # A peer appears under each spelling of its address that has been used.
        self.by_address: dict[str, Peer] = {}
        self.by_number: dict[int, Peer] = {}
        self._by_incarnation: dict[bytes, Peer] = {}
        self._numbers = count(1)
        self._unconnected: dict[Peer, None] = {}  # oldest first

    def get(self, address: str) -> Peer:
        """The peer at `address`, which is made on first use. For any thread."""
        if type(address) is PeerAddress and address.peer.table is self:
            return address.peer
        if isinstance(address, str) and address in self.by_address:
            return self.by_address[address]
        if split_address(address)[1] == 0:
            raise ValueError(f"{address} has no port. Use the .address of the started router.")
        address = normalise(address)
        if (peer := self.by_address.get(address)) is None:
            new = self._make(address)
            if (peer := self.by_address.setdefault(address, new)) is not new:
                self._forget(new)
        return peer

    def reach(self, address: str) -> Peer:
        """As `get`, but in place of a peer that has left, whoever is at `address` now."""
        peer = self.get(address)
        if peer.why_leaving is None or address is peer.name:
            return peer
        # A frozen one would never answer, and dials would pile up.
        if peer.is_marked_lost and peer.successor is not None and peer.successor.is_dialling:
            return peer
        peer.successor = successor = self.renew(normalise(address))
        successor.replaces = peer
        return successor

    def renew(self, address: str) -> Peer:
        """Has `address` lead to a peer that is yet to be reached. For any thread."""
        self._assign(address, peer := self._make(address))
        return peer

    def identify(self, identity: Identity, stream: Stream, dialled: Peer | None = None) -> Peer:
        """The peer on a new stream. The one that we dialled becomes its alias, if it may."""
        peer = self._by_incarnation.get(identity.incarnation)
        # A dial from before the loss brings nobody back.
        if peer is None or (peer.may_return and peer is not dialled):
            peer = self._begin_stay(identity, dialled, has_gap=peer is not None)
        peer.count_traffic(stream)
        if dialled is not None and peer.why_leaving is None:
            if dialled is not peer and not dialled.real and self._is_vacant(dialled, identity):
                self._merge(dialled, peer)
            if peer in (dialled, dialled.real):
                peer.dialled_at = dialled.dialled_at or dialled.address
        self._forget_oldest()
        return peer

    def on_notice(self, number: int, wanted: int) -> None:
        if (peer := self.by_number.get(number)) is not None:
            self._count_leftovers(peer) if peer.is_gone else peer.look(wanted)
        self._forget_oldest()

    def note_channel(self, peer: Peer, kind: int) -> None:
        self._unconnected.pop(peer, None)
        self.on_channel(peer, kind)
        self.events.join(peer)

    def note_leaving(self, peer: Peer) -> None:
        if peer.replaces is None:
            self._unconnected.pop(peer, None)
            self.leftovers.expect(peer)

    def note_gone(self, peer: Peer) -> None:
        peer.count_traffic()
        if (departed := peer.replaces) is None:
            self._count_leftovers(peer)
        else:
            # Failed attempts must not push the departures themselves out of memory.
            if self.by_address.get(peer.address) is peer and departed.number in self.by_number:
                self.by_address[peer.address] = departed
                if self._unconnected.pop(departed, False) is None:
                    self._remember(departed)
            self._forget(peer)
        self._forget_oldest()
        self.on_gone(peer)
        self.events.leave(peer)

    def remove_group(self, group: PeerGroup) -> None:
        if group in self.groups:
            self.groups.remove(group)
            for peer in list(self.by_number.values()):
                if peer.address in group and not peer.channels:
                    self._count_leftovers(peer) if peer.is_gone else self._remember(peer)

    def traffic(self) -> dict[str, tuple[int, int]]:
        """For any thread: the bytes sent to and received from each address."""
        totals: dict[str, tuple[int, int]] = {}
        for peer in self.by_number.copy().values():
            (sent, received), before = peer.traffic, totals.get(peer.address, (0, 0))
            totals[peer.address] = before[0] + sent, before[1] + received
        return totals

    def _make(self, address: str) -> Peer:
        peer = Peer(self, address, next(self._numbers))
        self.by_number[peer.number] = peer
        self._remember(peer)
        return peer

    def _assign(self, address: str, peer: Peer) -> None:
        if (earlier := self.by_address.get(address)) is not None:
            for group in self.groups:
                group.keep(address, earlier)
        peer.spellings.add(address)
        self.by_address[address] = peer

    def _begin_stay(self, identity: Identity, dialled: Peer | None, *, has_gap: bool) -> Peer:
        peer = holder = self.by_address.get(identity.address)
        for lost in (each.replaces or each for each in (holder, dialled) if each is not None):
            if lost.is_marked_lost and not lost.incarnation and identity.started_at <= lost.left_at:
                return self._note_incarnation(lost, identity)
        # Only a dial shows that a router which we know has been replaced.
        is_free = peer is not None and (peer is dialled or peer.incarnation is None)
        if not (
            peer
            and is_free
            and peer.address == identity.address
            and self._is_vacant(peer, identity)
        ):
            peer = self._make(identity.address)
            # The router that we reached there has the better claim, for as long as it lives.
            if not (holder and holder.dialled_at and holder.has_streams and not holder.why_leaving):
                self._assign(identity.address, peer)
            if holder is not None and holder.why_leaving is not None:
                for spelling in [x for x in holder.spellings if self.by_address.get(x) is holder]:
                    self.reach(spelling)
        was_tried, peer.replaces, peer.has_gap = peer.replaces, None, has_gap
        if has_gap and was_tried:
            _fail_transfers(peer)
        return self._note_incarnation(peer, identity)

    def _note_incarnation(self, peer: Peer, identity: Identity) -> Peer:
        self._by_incarnation.pop(peer.incarnation or b"", None)
        self._by_incarnation[identity.incarnation], peer.incarnation = peer, identity.incarnation
        return peer

    def _is_vacant(self, peer: Peer, identity: Identity) -> bool:
        """Whether nothing ties it to another router, so that its calls may go to this one."""
        if peer.channels or peer.why_leaving is not None:
            return False
        groups = (group for group in self.groups if peer.incarnation and peer.address in group)
        return all(identity.started_at < group.formed_at for group in groups)

    def _merge(self, alias: Peer, peer: Peer) -> None:
        was_tried, alias.real, alias.replaces = alias.replaces, peer, None
        for address in alias.spellings:
            if self.by_address.get(address) is alias:
                self._assign(address, peer)
        self._forget(alias)
        if peer.has_gap and was_tried:
            _fail_transfers(alias)
        lib.kf_peer_merge(alias.native, peer.native)
        peer.dialled_at = alias.dialled_at or alias.address
        calls, alias.calls = alias.calls, {}
        peer.calls.update(calls)
        for call in calls:
            if not call.done and not isinstance(call, OpenLane):
                call.retract()
                peer.begin(call)

    def _is_member(self, peer: Peer) -> bool:
        return any(peer.address in group for group in self.groups)

    def _count_leftovers(self, peer: Peer) -> None:
        if not self.leftovers.count(peer, may_drop=not self._is_member(peer)):
            self._remember(peer)

    def _remember(self, peer: Peer) -> None:
        self._unconnected[peer] = None

    def _forget_oldest(self) -> None:
        if len(self._unconnected) <= _MOST_REMEMBERED:
            return
        for peer in list(self._unconnected)[:-_MOST_REMEMBERED]:
            if peer.is_gone or not (peer.is_dialling or peer.is_needed):
                self._unconnected.pop(peer, None)
                if not self._is_member(peer):
                    self._forget(peer)

    def _forget(self, peer: Peer) -> None:
        for address in peer.spellings:
            if self.by_address.get(address) is peer:
                del self.by_address[address]
                self._links.faults.pop(address, None)
        if self._by_incarnation.get(incarnation := peer.incarnation or b"") is peer:
            del self._by_incarnation[incarnation]
        self.by_number.pop(peer.number, None)
        self._unconnected.pop(peer, None)
        peer.successor = None


def _fail_transfers(peer: Peer) -> None:
    lib.kf_peer_set_state(peer.native, lib.KF_GONE)
    lib.kf_peer_set_state(peer.native, lib.KF_PRESENT)
