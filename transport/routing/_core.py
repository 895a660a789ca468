"""The parts of a router: its peers, its listener, and the calls in progress."""

import asyncio
from functools import partial

from kungfu.native import lib
from kungfu.transport.connections._dialler import Dialler
from kungfu.transport.connections._handshaker import Handshaker, Identity, Purpose
from kungfu.transport.connections._lanes import (
    AcceptLane,
    ConnectionCall,
    Lane,
    LaneAcceptor,
    OpenLane,
)
from kungfu.transport.connections._link import Stream
from kungfu.transport.connections._link_table import LinkTable
from kungfu.transport.connections._listener import Listener
from kungfu.transport.connections._resources import RouterResources
from kungfu.transport.errors import TransportError, TransportTimeoutError
from kungfu.transport.routing._mailbox import Mailbox, wake
from kungfu.transport.routing._peer_table import PeerTable
from kungfu.transport.routing._peers import Peer


class RouterCore:
    """Waits for connections, times them out, and closes everything in order."""

    def __init__(self, handshaker: Handshaker, family: int, timeout: float) -> None:
        self.why_unusable: str | None = "has not started. Use `async with`, or await start()."
        self.started_at = 0.0
        self.resources, self.lanes = RouterResources(), LaneAcceptor()
        self.mailbox = Mailbox(self.resources)
        self.links = LinkTable(self.resources, handshaker, family)
        self.dialler = Dialler(self.links, handshaker, family)
        self.peers = PeerTable(self.links, self.dialler, self.mailbox, self.lanes)
        self.listener = Listener(self.links, handshaker, family, timeout, self.lanes, self._on_peer)
        self.mailbox.on_peer = self.peers.on_notice

    async def run(
        self,
        call: ConnectionCall,
        peer: Peer,
        timeout: float,
        action: str,
        watch_after: float | None = None,
    ) -> None:
        """Begins a call for a lane or a channel, and waits for it."""
        peer.begin(call)
        if call.done:
            return await self._wait(call, timeout, action, peer)
        peer.calls[call] = None
        timer = watch_after and self.resources.loop.call_later(watch_after, peer.watch)
        try:
            await self._wait(call, timeout, action, peer)
        finally:
            if timer and not self.resources.abandoned:
                timer.cancel()
            (peer.real or peer).calls.pop(call, None)

    async def _wait(self, call: ConnectionCall, timeout: float, action: str, peer: Peer) -> None:
        """`action` names the call in the message of a timeout."""
        try:
            await (asyncio.sleep(0) if call.done else self._sleep(call, timeout))
        except BaseException:
            if not self.resources.abandoned:
                call.retract()
            raise
        if not call.done:
            mode = lib.KF_RECEIVES if isinstance(call, AcceptLane) else lib.KF_PEER_TO_PEER
            needs = call if isinstance(call, OpenLane) else mode
            status, cause = peer.dial_report(needs) or (call.progress(), None)
            text = f"{action} timed out after {timeout:g} s. {status}"
            call.retract()
            raise TransportTimeoutError(text.rstrip()) from cause
        if call.error is not None:
            raise call.error

    async def _sleep(self, call: ConnectionCall, timeout: float) -> None:
        woken = self.resources.loop.create_future()
        call.wake = partial(wake, woken)
        timer = self.resources.loop.call_later(timeout, call.wake)
        try:
            await woken
        finally:
            call.wake = None
            if not self.resources.abandoned:
                timer.cancel()

    async def close(self, timeout: float) -> None:
        self.listener.admit_only_resumes()
        self.peers.events.close()
        self.resources.cancel_tasks(spared=self.links.resuming)
        peers = list(self.peers.by_number.values())
        channels = [channel for peer in peers for channel in peer.channels]
        lanes = list(self.lanes.open)
        for peer in peers:
            peer.why_leaving = peer.why_leaving or "this router was closed"
            for call in list(peer.calls):
                call.fail(TransportError("the router was closed during the call"))
        self.mailbox.begin_closing()
        try:
            await asyncio.gather(
                *(channel.leave(timeout) for channel in channels),
                *(lane.finish(timeout) for lane in lanes),
            )
            self.listener.close()
            if tasks := self.resources.cancel_tasks():
                # Ours end at once. The deadline is for a handler that resists cancelling.
                await asyncio.wait(tasks, timeout=max(timeout, 1))
        finally:
            for channel in channels:
                channel.stop()
                channel.stream.close()
            for lane in lanes:
                lane.close()
            self.links.close()
            self.resources.cancel_tasks()
            for owned in list(self.resources.sockets):
                owned.close()
            for peer in peers:
                peer.stop_timer()
                peer.channels.clear()
            self.mailbox.close()

    def _on_peer(self, stream: Stream, identity: Identity, purpose: Purpose) -> None:
        peer = self.peers.identify(identity, stream)
        if purpose.lane is None:
            peer.attach(stream, purpose.kind)
        else:
            self.lanes.deliver(purpose.lane, Lane(stream, peer.address, self.lanes.open))
