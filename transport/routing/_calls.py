"""A router's calls, in both directions: gives each peer's channel a `Caller` and a `Callee`."""

import asyncio
from itertools import count
from time import monotonic
from typing import Any

import msgpack

from kungfu.native import lib
from kungfu.transport.connections._lanes import OpenChannel
from kungfu.transport.kinds import Kind
from kungfu.transport.routing._callee import Callee, CallHandler
from kungfu.transport.routing._caller import Caller, OutgoingCall
from kungfu.transport.routing._core import RouterCore
from kungfu.transport.routing._envelopes import Envelopes
from kungfu.transport.routing._payloads import pack_payload
from kungfu.transport.routing._peers import Peer
from kungfu.transport.routing._waiting import error_for
from kungfu.transport.timers import Deadline

# How long closing waits for callers to ask for the replies that were returned.
_REPLY_SECONDS = 1.0


class Calls:
    def __init__(self, core: RouterCore) -> None:
        self._core = core
        self.handlers: dict[str, CallHandler] = {}
        self._callers: dict[Peer, Caller] = {}
        self._callees: dict[Peer, Callee] = {}
        self._numbers = count()
        self._pack = msgpack.Packer().pack
        self._is_closing = False
        core.peers.on_channel, core.peers.on_gone = self._on_channel, self._on_gone

    async def begin(
        self, sort: int, address: str, name: str, payload: Any, timeout: float
    ) -> tuple[Caller, OutgoingCall]:
        """Sends a call, or queues it. The caller must `finish` it."""
        packed, deadline = pack_payload(payload, self._numbers), monotonic() + timeout
        peer = self._core.peers.reach(address)
        if peer not in self._callers:
            await self._core.run(OpenChannel(), peer, timeout, f"calling {name!r} at {address}")
            peer = peer.real or peer
        if self._core.why_unusable is not None:
            raise error_for(lib.KF_CLOSED, peer)
        if peer.why_leaving is not None:
            raise peer.gone_error()
        call = OutgoingCall(sort, next(self._numbers), name, packed, timeout, deadline)
        (caller := self._callers[peer]).begin(call)
        return caller, call

    async def close(self, timeout: float) -> None:
        """Stops serving, and lets the replies that have been returned get under way."""
        self._is_closing = True
        for callee in self._callees.values():
            callee.stop()
        deadline = Deadline(min(timeout, _REPLY_SECONDS))
        while deadline.time_left and any(callee.unsent for callee in self._callees.values()):
            await asyncio.sleep(0.002)

    def _on_gone(self, peer: Peer) -> None:
        """At once, so that no handler for it begins after `on_peer` has told of its end."""
        if (callee := self._callees.get(peer)) is not None:
            callee.stop()

    def _on_channel(self, peer: Peer, kind: int) -> None:
        # A job's own router makes no calls, and a posted receive would slow its messages.
        if kind != Kind.PEER_TO_PEER or peer in self._callers or self._core.mailbox.has_thread:
            return
        envelopes = Envelopes(self._core.peers, peer, self._numbers, self._pack)
        caller = self._callers[peer] = Caller(envelopes)
        callee = self._callees[peer] = Callee(envelopes, self.handlers)
        if self._is_closing:
            callee.stop()

        def on_deadline(now: float) -> None:
            caller.on_deadline(now)
            callee.on_deadline(now)

        def on_end() -> None:
            del self._callers[peer], self._callees[peer]
            caller.on_end()
            callee.stop()

        envelopes.on_caller_envelope = callee.on_envelope
        envelopes.on_server_envelope = caller.on_envelope
        envelopes.on_read, envelopes.on_deadline = callee.start_waiting, on_deadline
        envelopes.on_end = on_end
