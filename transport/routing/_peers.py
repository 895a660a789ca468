"""The other routers that this one knows of.

Connections carry messages both ways. When both ends dial at once both connections stay, and each
end sends on the one it got first, which keeps its messages in order.

    present --(goodbye, broken connection, mark_lost)--> leaving --(all is read)--> gone
"""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from kungfu.native import address_of, ffi, lib
from kungfu.native.limits import explain_errno, no_memory_for
from kungfu.transport.addresses import normalise, split_address
from kungfu.transport.connections._channel import MessageChannel
from kungfu.transport.connections._dialler import Dialler
from kungfu.transport.connections._handshaker import Identity, Purpose
from kungfu.transport.connections._lanes import AcceptLane, Lane, LaneAcceptor, LaneCall, OpenLane
from kungfu.transport.connections._link import Stream
from kungfu.transport.connections._resources import RouterResources
from kungfu.transport.errors import HandshakeError, PeerGoneError, TransportError
from kungfu.transport.kinds import WATCH
from kungfu.transport.routing._mailbox import Mailbox

# A server may see any number of clients come and go.
_MOST_REMEMBERED_GONE = 16384
# How long a lost peer's last messages get to arrive on its other connections. It passes in
# several steps, so that even a starved loop gets the turns that it needs to read them.
_GRACE_STEPS = 5
_GRACE_STEP = 0.05

DialReport = tuple[str, OSError | None]


class Peer:
    """One other router: the connections to it, the calls that need it, and whether it is gone."""

    def __init__(self, table: "PeerTable", address: str, number: int) -> None:
        self._table, self.address, self.number = table, address, number
        if not (native := lib.kf_peer_new(table.mailbox.native, number)):
            raise no_memory_for("a peer")
        self.native: Any = ffi.gc(native, lib.kf_peer_release)
        self.handle = address_of(native)  # for `post_transfer`, on any thread
        self.channels: set[MessageChannel] = set()
        # Oldest first: should this turn out to be another peer's alias, they begin again in order.
        self.calls: dict[LaneCall, None] = {}
        self.why_leaving: str | None = None
        self.is_gone = False
        self._incarnation: bytes | None = None
        self._left_at = 0.0
        self._last_reason = ""  # Outlasts the coming of another router to this address.
        self.refusal: Exception = HandshakeError()
        self._connected: set[int] = set()
        self._dials: dict[int | OpenLane, asyncio.Task[None]] = {}
        self._dial_reports: dict[int | OpenLane, DialReport] = {}
        self._grace: asyncio.TimerHandle | None = None
        # The open streams, and what closed ones sent and received. Other threads read it whole.
        self._traffic: tuple[list[Stream], int, int] = [], 0, 0

    def count_traffic(self, stream: Stream) -> None:
        streams, sent, received = self._traffic
        closed = [each.link for each in streams if each.closed]
        self._traffic = (
            [*(each for each in streams if not each.closed), stream],
            sent + sum(link.sent for link in closed),
            received + sum(link.received for link in closed),
        )

    @property
    def traffic(self) -> tuple[int, int]:
        """The bytes sent and received on all connections, lanes included. For any thread."""
        streams, sent, received = self._traffic
        links = [each.link for each in streams]
        return sent + sum(k.sent for k in links), received + sum(k.received for k in links)

    def gone_error(self) -> PeerGoneError:
        return PeerGoneError(f"{self.address} is gone: {self._last_reason}", self.address)

    def dial_report(self, needs: int | OpenLane) -> DialReport | None:
        """The state and last error of the dial that a lane, or a transfer of this mode, needs."""
        reports = self._dial_reports.copy()
        if isinstance(needs, OpenLane):
            return reports.get(needs)
        if not needs & lib.KF_RECEIVES:
            return None if (kind := needs & WATCH) in self._connected else reports.get(kind)
        for_messages = (report for key, report in reports.items() if isinstance(key, int))
        return None if self.channels else next(for_messages, None)

    def begin(self, call: LaneCall) -> None:
        """Hands the call to what serves it. What has arrived is given out even if the peer left."""
        if isinstance(call, AcceptLane):
            self._table.lanes.post(call, self.address)
        elif self.why_leaving is not None:
            call.finish(self.gone_error())
        elif isinstance(call, OpenLane):
            call.task = self._start_dial(call, call.purpose)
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
        is_dialling = any(isinstance(key, int) for key in self._dials)
        if not (self.channels or is_dialling or self.why_leaving) and self._is_needed():
            self._dial(WATCH)

    def _is_needed(self) -> bool:
        return bool(self.calls or lib.kf_peer_look(self.native).has_transfers)

    def note_incarnation(self, identity: Identity) -> None:
        """Starts afresh if another router has replaced the one that we knew at this address."""
        if self._incarnation is not None:
            is_new = identity.incarnation != self._incarnation
        else:
            is_new = self.why_leaving is not None and identity.started_at > self._left_at
        # With no connection to the old router and no news of its end, no call depends on it.
        if is_new and (self.channels or self.why_leaving is not None):
            # These dials reach the new router, which would take an abandoned one for our end.
            dials = {key: self._dials.pop(key) for key in list(self._dials) if isinstance(key, int)}
            self.lose("another router has taken its address")
            self._mark_gone()
            self._dials.update(dials.items())
            self.why_leaving, self.is_gone = None, False
            lib.kf_peer_set_state(self.native, lib.KF_PRESENT)
        self._incarnation = identity.incarnation

    def attach(self, stream: Stream, kind: int) -> None:
        if self.is_gone:
            stream.close()
            return
        try:
            self.channels.add(MessageChannel(stream, self.native, kind, self._on_channel_end))
        except OSError as error:
            stream.close()
            reason = explain_errno(error.errno or 0)
            return self.lose(f"this router cannot serve its connection, since {reason}")
        self._connected.add(kind)

    def lose(self, reason: str, *, orderly: bool = False) -> None:
        if self.is_gone:
            return
        if self.why_leaving is None:
            self.why_leaving, self._last_reason, self._left_at = reason, reason, time.monotonic()
            lib.kf_peer_set_state(self.native, lib.KF_LEAVING)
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
            loop = self._table.resources.loop
            self._grace = loop.call_later(_GRACE_STEP, self._count_down, steps - 1)

    def _mark_gone(self) -> None:
        if self.is_gone:
            return
        self.is_gone = True
        self.stop_timer()
        for channel in list(self.channels):
            channel.cut()
        for task in self._dials.values():
            if task is not asyncio.current_task():
                task.cancel()
        self._dials.clear()
        self._dial_reports.clear()
        lib.kf_peer_set_state(self.native, lib.KF_GONE)
        self._connected.clear()
        for call in list(self.calls):
            call.fail(self.gone_error())
        self._table.remember_gone(self)

    def _on_channel_end(self, channel: MessageChannel, fault: str | None) -> None:
        self.channels.discard(channel)
        self.lose(fault or "it closed its router", orderly=fault is None)

    def _dial(self, kind: int) -> None:
        if kind not in self._dials and kind not in self._connected:
            self._start_dial(kind, Purpose(kind, rings=kind != WATCH))

    def _start_dial(self, key: int | OpenLane, purpose: Purpose) -> asyncio.Task[None]:
        """Dials in a task that outlives calls: the peer takes an abandoned dial for our death."""
        task = self._dials[key] = self._table.resources.spawn(self._run_dial(key, purpose))
        task.add_done_callback(partial(self._forget_dial, key))
        return task

    async def _run_dial(self, key: int | OpenLane, purpose: Purpose) -> None:
        def is_wanted() -> bool:
            if self.why_leaving or key in self._connected:
                return False
            return (
                not key.done
                if isinstance(key, OpenLane)
                else bool(self.channels) or self._is_needed()
            )

        def report(status: str, failure: OSError | None) -> None:
            self._dial_reports[key] = status, failure

        try:
            reached = await self._table.dialler.dial(self.address, purpose, is_wanted, report)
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
        peer = self._table.identify(identity, stream, dialled=self)
        if isinstance(key, OpenLane):
            if key.done:
                stream.close()
            else:
                key.lane = Lane(stream, self.address, self._table.lanes.open)
                key.finish()
            if peer is not self:
                # It has taken over our calls, but not the dial that was to watch for them.
                peer.watch()
            return
        peer.attach(stream, key)
        if not stream.is_local and peer.why_leaving is None:
            peer._dial(WATCH)

    def _on_refusal(self, key: int | OpenLane, error: Exception) -> None:
        if isinstance(key, OpenLane):
            key.finish(error)
        elif key not in self._connected:
            self.refusal = error
            lib.kf_peer_refuse(self.native, key)
            for call in list(self.calls):
                if not self.channels and isinstance(call, AcceptLane):
                    call.fail(type(error)(*error.args))


@dataclass
class PeerTable:
    """Every peer by its address, and the parts of the router that peers share."""

    resources: RouterResources
    dialler: Dialler
    mailbox: Mailbox
    lanes: LaneAcceptor
    # A peer appears under each spelling of its address that has been used.
    by_address: dict[str, Peer] = field(default_factory=dict)
    by_number: dict[int, Peer] = field(default_factory=dict)
    _numbers: "count[int]" = field(default_factory=lambda: count(1))
    _gone: deque[Peer] = field(default_factory=deque)

    def get(self, address: str) -> Peer:
        """The peer at `address`, which is made on first use. For any thread."""
        if isinstance(address, str) and address in self.by_address:
            return self.by_address[address]
        if split_address(address)[1] == 0:
            raise ValueError(f"{address} has no port. Use the .address of the started router.")
        return self._find_or_add(normalise(address))

    def _find_or_add(self, address: str) -> Peer:
        if (peer := self.by_address.get(address)) is None:
            new = Peer(self, address, next(self._numbers))
            self.by_number[new.number] = new
            if (peer := self.by_address.setdefault(address, new)) is not new:
                del self.by_number[new.number]
        return peer

    def error_for(self, state: int, address: str | None) -> Exception:
        """Why a transfer ended with KF_PEER_GONE, KF_REFUSED or KF_CLOSED. For any thread."""
        if address is None or state not in (lib.KF_PEER_GONE, lib.KF_REFUSED):
            return TransportError("the router was closed during the call")
        peer = self.get(address)
        refusal = peer.refusal
        return peer.gone_error() if state == lib.KF_PEER_GONE else type(refusal)(*refusal.args)

    def on_notice(self, number: int, wanted: int) -> None:
        if (peer := self.by_number.get(number)) is not None:
            peer.look(wanted)

    def identify(self, identity: Identity, stream: Stream, dialled: Peer | None = None) -> Peer:
        """The peer on a new stream. If we dialled another address, that one becomes an alias."""
        peer = self._find_or_add(identity.address)
        peer.note_incarnation(identity)
        peer.count_traffic(stream)
        if dialled is not None and dialled is not peer:
            self.by_address[dialled.address] = peer
            self.by_number.pop(dialled.number, None)
            lib.kf_peer_merge(dialled.native, peer.native)
            calls, dialled.calls = dialled.calls, {}
            peer.calls.update(calls)
            for call in calls:
                if not call.done and not isinstance(call, OpenLane):
                    call.retract()
                    peer.begin(call)
        return peer

    def traffic(self) -> dict[str, tuple[int, int]]:
        """For any thread: the bytes sent to and received from each peer."""
        return {peer.address: peer.traffic for peer in self.by_address.copy().values()}

    def remember_gone(self, peer: Peer) -> None:
        self._gone.append(peer)
        if len(self._gone) > _MOST_REMEMBERED_GONE and (oldest := self._gone.popleft()).is_gone:
            if lib.kf_peer_look(oldest.native).has_messages:
                return self._gone.append(oldest)
            self.by_address.pop(oldest.address, None)
            self.by_number.pop(oldest.number, None)
