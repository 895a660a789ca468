"""The parts of a router: its peers, its listener, and the calls in progress."""

import asyncio

from kungfu.native import lib
from kungfu.transport.connections._dialler import Dialler
from kungfu.transport.connections._handshaker import Handshaker, Identity, Purpose
from kungfu.transport.connections._lanes import Lane, LaneAcceptor, OpenLane
from kungfu.transport.connections._link import Stream
from kungfu.transport.connections._link_table import LinkTable
from kungfu.transport.connections._listener import Listener
from kungfu.transport.connections._resources import RouterResources
from kungfu.transport.errors import TransportError, TransportTimeoutError
from kungfu.transport.protocol._call import RouterCall
from kungfu.transport.routing._mailbox import Mailbox
from kungfu.transport.routing._peers import LaneCall, Peer, PeerTable

# Calls that need not wait still yield now and then, so a tight loop starves no other task.
_CALLS_PER_YIELD = 64


class RouterCore:
    """Waits for calls, times them out, and closes everything in order."""

    def __init__(self, handshaker: Handshaker, family: int, timeout: float) -> None:
        self.why_unusable: str | None = "has not started. Use `async with`, or await start()."
        self.started_at = 0.0
        self.resources, self.lanes = RouterResources(), LaneAcceptor()
        self.mailbox = Mailbox(self.resources)
        self.links = LinkTable(self.resources, handshaker, family)
        self.dialler = Dialler(self.links, handshaker, family)
        self.peers = PeerTable(self.resources, self.dialler, self.mailbox, self.lanes)
        self.listener = Listener(self.links, handshaker, family, timeout, self.lanes, self._on_peer)
        self.mailbox.on_peer = self.peers.on_notice
        self.calls_until_yield = _CALLS_PER_YIELD

    async def run(
        self,
        call: LaneCall,
        address: str,
        timeout: float,
        action: str,
        watch_after: float | None = None,
    ) -> None:
        """Begins a call for a lane with the peer at `address`, and waits for it."""
        peer = self.peers.get(address)
        peer.begin(call)
        if call.done:
            await self.wait(call, timeout, action)
            return
        peer.calls[call] = None
        timer = watch_after and self.resources.loop.call_later(watch_after, peer.watch)
        try:
            await self.wait(call, timeout, action, peer)
        finally:
            if timer and not self.resources.abandoned:
                timer.cancel()
            self.peers.by_address.get(peer.address, peer).calls.pop(call, None)

    async def wait(
        self, call: RouterCall, timeout: float, action: str, peer: Peer | None = None
    ) -> None:
        """Waits for a call that has begun. `action` names it in the message of a timeout."""
        try:
            if not call.done:
                await self._sleep(call, timeout)
            elif self.calls_until_yield:
                self.calls_until_yield -= 1
            else:
                self.calls_until_yield = _CALLS_PER_YIELD
                await asyncio.sleep(0)
        except BaseException:
            if not self.resources.abandoned:
                call.retract()
            raise
        if not call.done:
            needs = call if isinstance(call, OpenLane) else lib.KF_RECEIVES
            status, cause = (peer and peer.dial_report(needs)) or call.progress()
            text = f"{action} timed out after {timeout:g} s. {status}"
            call.retract()
            raise TransportTimeoutError(text.rstrip()) from cause
        if call.error is not None:
            raise call.error

    async def _sleep(self, call: RouterCall, timeout: float) -> None:
        loop = self.resources.loop
        woken = loop.create_future()

        def wake() -> None:
            if not woken.done():
                woken.set_result(None)

        call.wake = wake
        timer = loop.call_later(timeout, wake)
        try:
            await woken
        finally:
            call.wake = None
            if not self.resources.abandoned:
                timer.cancel()

    async def close(self, timeout: float) -> None:
        self.listener.admit_only_resumes()
        self.resources.cancel_tasks(spared=self.links.resuming)
        peers = set(self.peers.by_address.values())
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
