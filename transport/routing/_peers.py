"""One stay of another router: from its first connection until it leaves or is lost.

Connections carry messages both ways. When both ends dial at once both connections stay, and each
end sends on the one it got first, which keeps its messages in order.

    present --(goodbye, broken connection, mark_lost)--> leaving --(all is read)--> gone

A `Peer` never comes back. The next router at its address, or its own after a loss, is a new one.
"""

import asyncio
import copy
import time
from functools import partial
from typing import Any, Protocol, Self

from kungfu.native import address_of, ffi, lib
from kungfu.native.limits import explain_errno, no_memory_for
from kungfu.transport.connections._channel import MessageChannel
from kungfu.transport.connections._dialler import Dialler
from kungfu.transport.connections._handshaker import Identity, Purpose
from kungfu.transport.connections._lanes import (
    AcceptLane,
    ConnectionCall,
    Lane,
    LaneAcceptor,
    OpenChannel,
    OpenLane,
)
from kungfu.transport.connections._link import Stream
from kungfu.transport.connections._resources import RouterResources
from kungfu.transport.errors import HandshakeError, PeerGoneError, TransportError
from kungfu.transport.kinds import WATCH, Kind
from kungfu.transport.routing._mailbox import Mailbox

# How long a lost peer's last messages get to arrive on its other connections. It passes in
# several steps, so that even a starved loop gets the turns that it needs to read them.
_GRACE_STEPS = 5
_GRACE_STEP = 0.05

_GAP = "its link failed earlier, so messages may be missing. Make calls, or start a new router"

DialReport = tuple[str, OSError | None]


class PeerAddress(str):
    """A peer's address, which stands for that stay of the peer alone."""

    __slots__ = ("peer",)
    peer: "Peer"

    def __eq__(self, other: object) -> bool:
        if type(other) is PeerAddress and other.peer.table is self.peer.table:
            return other.peer is self.peer
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__


class PeerOwner(Protocol):
    """What a peer needs of its table."""

    resources: RouterResources
    dialler: Dialler
    mailbox: Mailbox
    lanes: LaneAcceptor

    def identify(self, identity: Identity, stream: Stream, dialled: "Peer") -> "Peer": ...
    def note_channel(self, peer: "Peer", kind: int) -> None: ...
    def note_leaving(self, peer: "Peer") -> None: ...
    def note_gone(self, peer: "Peer") -> None: ...


class Peer:
    """The connections to one router, the calls that need it, and whether it is gone."""

    def __init__(self, table: PeerOwner, address: str, number: int) -> None:
        self.table, self.address, self.number = table, address, number
        self.name = PeerAddress(address)
        self.name.peer = self
        self.dialled_at = ""  # The last spelling that a dial of ours got through to.
        self.spellings = {address}
        self.incarnation: bytes | None = None
        # Once it has turned out to be another spelling of that one's address.
        self.real: Peer | None = None
        # Until it is reached, the departed peer in whose place it is tried, with one dial.
        self.replaces: Peer | None = None
        self.successor: Peer | None = None  # the last that was tried in its place
        if not (native := lib.kf_peer_new(table.mailbox.native, number)):
            raise no_memory_for("a peer")
        self.native: Any = ffi.gc(native, lib.kf_peer_release)
        self.handle = address_of(native)  # for `post_transfer`, on any thread
        self.channels: set[MessageChannel] = set()
        # Oldest first: should this turn out to be another peer's alias, they begin again in order.
        self.calls: dict[ConnectionCall, None] = {}
        self.why_leaving: str | None = None
        self.is_gone = False
        self.left_at = 0.0
        self.said_goodbye = self.is_marked_lost = False
        # Its router was lost earlier, perhaps with messages on their way.
        self.has_gap = False
        self.refusal: Exception = HandshakeError()
        self.connected: set[int] = set()
        self._dials: dict[int | OpenLane, asyncio.Task[None]] = {}
        self._dial_reports: dict[int | OpenLane, DialReport] = {}
        self._grace: asyncio.TimerHandle | None = None
        # The open streams, and what closed ones sent and received. Other threads read it whole.
        self._traffic: tuple[list[Stream], int, int] = [], 0, 0

    def count_traffic(self, *new: Stream) -> None:
        """Also lets go of the streams that have closed."""
        streams, sent, received = self._traffic
        closed = [each.link for each in streams if each.closed]
        self._traffic = (
            [*(each for each in streams if not each.closed), *new],
            sent + sum(link.sent for link in closed),
            received + sum(link.received for link in closed),
        )

    @property
    def traffic(self) -> tuple[int, int]:
        """The bytes sent and received on all connections, lanes included. For any thread."""
        streams, sent, received = self._traffic
        links = [each.link for each in streams]
        return sent + sum(k.sent for k in links), received + sum(k.received for k in links)

    @property
    def has_streams(self) -> bool:
        return not all(stream.closed for stream in self._traffic[0])

    @property
    def may_return(self) -> bool:
        return self.is_gone and not (self.said_goodbye or self.is_marked_lost)

    @property
    def is_dialling(self) -> bool:
        return any(isinstance(key, int) for key in self._dials)

    @property
    def is_needed(self) -> bool:
        return bool(self.calls or lib.kf_peer_look(self.native).has_transfers)

    def gone_error(self) -> PeerGoneError:
        reason = self.why_leaving or _GAP
        return PeerGoneError(f"{self.address} is gone: {reason}", self.address)

    def dial_report(self, needs: int | OpenLane) -> DialReport | None:
        """The state and last error of the dial that a lane, or a transfer of this mode, needs."""
        reports = self._dial_reports.copy()
        if isinstance(needs, OpenLane):
            return reports.get(needs)
        if not needs & lib.KF_RECEIVES:
            return None if (kind := needs & WATCH) in self.connected else reports.get(kind)
        for_messages = (report for key, report in reports.items() if isinstance(key, int))
        return None if self.channels else next(for_messages, None)

    def begin(self, call: ConnectionCall) -> None:
        """Hands the call to what serves it. What has arrived is given out even if the peer left."""
        if isinstance(call, AcceptLane):
            self.table.lanes.post(call, self.address)
        elif self.why_leaving is not None:
            call.finish(self.gone_error())
        elif isinstance(call, OpenLane):
            call.task = self._start_dial(call, call.purpose)
        elif Kind.PEER_TO_PEER in self.connected:
            call.finish()
        else:
            self._dial(Kind.PEER_TO_PEER)
        if self.is_gone:
            call.fail(self.gone_error())

    def look(self, wanted: int) -> None:
        """Acts on the mailbox's notice: of channels that changed, and a bit for each to dial."""
        for channel in list(self.channels):
            channel.look()
        for kind in range(WATCH):
            if wanted >> kind & 1 and self.why_leaving is None:
                self._dial(kind)
        self.watch()

    def watch(self) -> None:
        """Makes sure of a connection, because only a connection can tell of the peer's death."""
        if not (self.channels or self.is_dialling or self.why_leaving) and self.is_needed:
            self._dial(WATCH)

    def attach(self, stream: Stream, kind: int) -> None:
        if self.is_gone:
            stream.close()
            return self.count_traffic()
        try:
            self.channels.add(MessageChannel(stream, self.native, kind, self._on_channel_end))
        except OSError as error:
            stream.close()
            reason = explain_errno(error.errno or 0)
            return self.lose(f"this router cannot serve its connection, since {reason}")
        self.connected.add(kind)
        for call in list(self.calls):
            if kind == Kind.PEER_TO_PEER and isinstance(call, OpenChannel) and not call.done:
                call.finish()
        self.table.note_channel(self, kind)

    def mark_lost(self, reason: str) -> None:
        """Its router will not be admitted again."""
        (self.replaces or self).is_marked_lost = True
        self.lose(reason)

    def give_up(self, detail: str = "") -> None:
        """Ends the attempt to replace a departed peer, if this is one."""
        if self.replaces is not None and self.why_leaving is None:
            self.lose(f"{self.replaces.why_leaving}{detail}")
            self._mark_gone()

    def lose(self, reason: str, *, orderly: bool = False) -> None:
        if self.is_gone:
            return
        if self.why_leaving is None:
            self.left_at, self.why_leaving = time.monotonic(), reason
            lib.kf_peer_set_state(self.native, lib.KF_LEAVING)
            self.table.note_leaving(self)
        if not self.channels and not self._dials:
            self._mark_gone()
        # After a goodbye, the other connections may take their time to flush.
        elif self._grace is None and not (orderly and self.channels):
            self._count_down(_GRACE_STEPS)

    def stop_timer(self) -> None:
        if self._grace is not None:
            self._grace.cancel()
            self._grace = None

    def _count_down(self, steps: int) -> None:
        if steps == 0:
            self._mark_gone()
        else:
            loop = self.table.resources.loop
            self._grace = loop.call_later(_GRACE_STEP, self._count_down, steps - 1)

    def _mark_gone(self) -> None:
        if self.is_gone:
            return
        self.is_gone = True
        self.stop_timer()
        for channel in list(self.channels):
            channel.cut()
        # The other dials end by themselves. A new router would take an abandoned one for our end.
        for key, task in self._dials.items():
            if isinstance(key, OpenLane) and task is not asyncio.current_task():
                task.cancel()
        lib.kf_peer_set_state(self.native, lib.KF_GONE)
        self.connected.clear()
        for call in list(self.calls):
            call.fail(self.gone_error())
        self.table.note_gone(self)

    def _on_channel_end(self, channel: MessageChannel, fault: str | None) -> None:
        self.channels.discard(channel)
        self.said_goodbye |= fault is None
        self.lose(fault or "it closed its router", orderly=fault is None)

    def _dial(self, kind: int) -> None:
        if kind not in self._dials and kind not in self.connected:
            self._start_dial(kind, Purpose(kind, rings=kind != WATCH))

    def _start_dial(self, key: int | OpenLane, purpose: Purpose) -> asyncio.Task[None]:
        """Dials in a task that outlives calls: the peer takes an abandoned dial for our death."""
        task = self._dials[key] = self.table.resources.spawn(self._run_dial(key, purpose))
        task.add_done_callback(partial(self._forget_dial, key))
        # It may be frozen, and nothing must wait for it again.
        if self.replaces is not None and self.replaces.is_marked_lost:
            self.table.resources.loop.call_later(_GRACE_STEPS * _GRACE_STEP, self.give_up)
        return task

    async def _run_dial(self, key: int | OpenLane, purpose: Purpose) -> None:
        def is_wanted() -> bool:
            if key in self._dial_reports:
                self.give_up()
            if self.why_leaving or key in self.connected:
                return False
            return (
                not key.done if isinstance(key, OpenLane) else bool(self.channels) or self.is_needed
            )

        def report(status: str, failure: OSError | None) -> None:
            self._dial_reports[key] = status, failure

        try:
            address = self.dialled_at or self.address
            reached = await self.table.dialler.dial(address, purpose, is_wanted, report)
        except (TransportError, ValueError) as error:
            self._on_refusal(key, error)
        else:
            if reached is not None:
                self._on_reached(key, *reached)
            elif isinstance(key, OpenLane):
                key.fail(self.gone_error())
        # At once, so that the very next call can dial anew.
        self._forget_dial(key, asyncio.current_task())

    def _forget_dial(self, key: int | OpenLane, task: asyncio.Task[None] | None) -> None:
        if task is not None and self._dials.get(key) is task:
            del self._dials[key]
            self._dial_reports.pop(key, None)
            if self.why_leaving is not None:
                self.lose(self.why_leaving, orderly=True)

    def _on_reached(self, key: int | OpenLane, stream: Stream, identity: Identity) -> None:
        peer = self.table.identify(identity, stream, dialled=self)
        if peer not in (self, self.real):
            self.give_up()
            text = f"{self.address} is gone, or cannot be dialled: another router has its address"
            self._on_refusal(key, PeerGoneError(text, self.address))
        if not isinstance(key, OpenLane):
            peer.attach(stream, key)
            if not stream.is_local and peer.why_leaving is None:
                peer._dial(WATCH)
            return
        if key.done:
            stream.close()
        else:
            key.lane = Lane(stream, self.address, self.table.lanes.open)
            key.finish()
        if peer is not self:
            # It has taken over our calls, but not the dial that was to watch for them.
            peer.watch()

    def _on_refusal(self, key: int | OpenLane, error: Exception) -> None:
        self.give_up(f". A new dial failed: {error}")
        if isinstance(key, OpenLane):
            key.finish(error if self.why_leaving is None else self.gone_error())
        elif key not in self.connected and self.why_leaving is None:
            self.refusal = error
            lib.kf_peer_refuse(self.native, key)
            for call in list(self.calls):
                needed_it = isinstance(call, OpenChannel) and key == Kind.PEER_TO_PEER
                if needed_it or (isinstance(call, AcceptLane) and not self.channels):
                    call.fail(copy.copy(error))
