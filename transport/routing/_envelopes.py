"""The messages that calls consist of, to and from one peer.

They share the peer-to-peer channel, so a server can also `send` to a client that it cannot dial.
Each is an *envelope*, under ENVELOPE_KEY: a msgpack array of its sort, the caller's number for the
call, and these fields. `_payloads` describes a body.

    from the caller  CALL, STREAM    the handler's name, the seconds left, a body
                     CANCEL          none
                     CONSUMED        the cost of the items that it has read since it last said so
    from the server  ITEM            a body, and its size in bytes
                     REPLY           a body
                     END, CANCELLED  nil
                     FAILED          a list of the exception's class, text and traceback, as strings
                     UNKNOWN         a list of some of the names that it serves
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import Any

import msgpack

from kungfu.native import TRANSFERRED, WAITING, Transfer, lib, post_transfer
from kungfu.native.formatting import brief
from kungfu.transport.routing._payloads import ENVELOPE_KEY, Outgoing
from kungfu.transport.routing._peer_table import PeerTable
from kungfu.transport.routing._peers import Peer
from kungfu.transport.routing._waiting import error_for

# Every CALL and STREAM is answered by exactly one of the last five, even after a CANCEL.
CALL, STREAM, CANCEL, CONSUMED, ITEM, REPLY, END, FAILED, UNKNOWN, CANCELLED = range(10)

# A stream may be this far ahead of its reader. An item counts its size and this much more.
STREAM_WINDOW = 4 << 20
ITEM_OVERHEAD = 4096

_SEND = lib.KF_PEER_TO_PEER | lib.KF_SENDS | lib.KF_UNATTENDED
_RECEIVE = lib.KF_PEER_TO_PEER | lib.KF_RECEIVES | lib.KF_UNATTENDED


class Envelopes:
    """Keeps one receive posted, so that a peer that stops in mid-message holds up no other."""

    on_caller_envelope: Callable[..., None]
    on_server_envelope: Callable[..., None]
    on_read: Callable[[], None]  # after all that has arrived
    on_deadline: Callable[[float], None]  # gets the time, and must `wake_at` its other deadlines
    on_end: Callable[[], None]

    def __init__(
        self, peers: PeerTable, peer: Peer, numbers: Iterator[int], pack: Callable[[Any], bytes]
    ) -> None:
        self.peers, self.peer, self.numbers, self._pack = peers, peer, numbers, pack
        self.has_ended = False
        self._watch = peers.mailbox.watch
        self._deadline = math.inf
        self._receive = post_transfer(peer.handle, _RECEIVE, ENVELOPE_KEY, None, b"")
        self._watch_receive()

    def send(self, *fields: Any) -> Transfer | None:
        """Returns the send if it must wait. It is never retracted: its fate would be unknown."""
        transfer = post_transfer(self.peer.handle, _SEND, ENVELOPE_KEY, self._pack(fields), b"")
        if transfer.state != WAITING:
            return None
        self._watch(transfer, _do_nothing, math.inf)
        return transfer

    def send_parts(self, payload: Outgoing) -> list[Transfer]:
        post = partial(post_transfer, self.peer.handle, _SEND)
        return [post(key, data, b"") for key, data in payload.messages.items()]

    def wake_at(self, deadline: float) -> None:
        if deadline < self._deadline:
            self._deadline = deadline
            self._watch(self._receive, self._read, deadline)

    def error(self) -> Exception:
        """Why it has ended."""
        return error_for(self._receive.state, self.peer)

    def _watch_receive(self) -> None:
        if self._watch(self._receive, self._read, self._deadline) != WAITING:
            self.peers.resources.loop.call_soon(self._read)

    def _read(self) -> None:
        if self.has_ended or self.peers.resources.abandoned:
            return
        while (state := self._receive.state) == TRANSFERRED:
            try:
                data = self._receive.take()
                self._receive = post_transfer(self.peer.handle, _RECEIVE, ENVELOPE_KEY, None, b"")
                fields = msgpack.unpackb(data)
                (self.on_caller_envelope if fields[0] < ITEM else self.on_server_envelope)(*fields)
            except Exception as error:
                self.peer.lose(f"its call could not be read: {brief(error)}")
        if state != WAITING:
            self.has_ended = True
            if state == lib.KF_NO_MEMORY:
                self.peer.lose("there is no memory for its calls")
            return self.on_end()
        if (now := monotonic()) >= self._deadline:
            self._deadline = math.inf
            self.on_deadline(now)
        try:
            self.on_read()
        finally:
            self._watch_receive()


def _do_nothing() -> None:
    pass
