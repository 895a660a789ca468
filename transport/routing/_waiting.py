"""Awaits a router's send, receive or ping that did not end at once."""

import asyncio
import copy
from collections.abc import Callable
from functools import partial
from itertools import cycle
from time import monotonic

from kungfu.native import TRANSFERRED, WAITING, Transfer, lib
from kungfu.native.limits import no_memory_for
from kungfu.transport.errors import TransportError, TransportTimeoutError
from kungfu.transport.routing._mailbox import wake
from kungfu.transport.routing._peer_table import PeerTable
from kungfu.transport.routing._peers import Peer

_NEEDS_BUFFER: int = lib.KF_NEEDS_BUFFER

_CALLS_PER_YIELD = 64


def yield_counter() -> Callable[[], bool]:
    """Tells calls that need not wait when to yield, so that a tight loop starves no other task."""
    return cycle([False] * (_CALLS_PER_YIELD - 1) + [True]).__next__


async def wait_for_transfer(
    peers: PeerTable,
    transfer: Transfer,
    mode: int,
    peer: Peer | None,
    name: str,
    timeout: float,
    room: int = 0,
) -> None:
    """Returns once it has succeeded, or else retracts it. `room` is the size of `into`."""
    mailbox, deadline = peers.mailbox, monotonic() + timeout
    try:
        if transfer.state == TRANSFERRED:
            await asyncio.sleep(0)
        while (state := transfer.state) != TRANSFERRED:
            if state == _NEEDS_BUFFER:
                _supply_bytes(peers, transfer)
            elif state != WAITING:
                raise _error(peers, transfer, peer, name, room)
            else:
                woken = peers.resources.loop.create_future()
                if mailbox.watch(transfer, partial(wake, woken), deadline) == WAITING:
                    await woken
                    if transfer.state == WAITING and monotonic() >= deadline:
                        raise _timeout_error(transfer, mode, peer, name, timeout)
    except BaseException:
        transfer.retract()
        raise


def error_for(state: int, peer: Peer | None) -> Exception:
    """Why a transfer ended with KF_PEER_GONE, KF_REFUSED or KF_CLOSED. For any thread."""
    if peer is None or state not in (lib.KF_PEER_GONE, lib.KF_REFUSED):
        return TransportError("the router was closed during the call")
    peer = peer.real or peer
    return peer.gone_error() if state == lib.KF_PEER_GONE else copy.copy(peer.refusal)


def _supply_bytes(peers: PeerTable, transfer: Transfer) -> None:
    if arrival := transfer.arrival():
        try:
            transfer.supply(arrival[0], arrival[2])
        except (MemoryError, OverflowError):
            raise _memory_error(peers, transfer) from None


def _error(
    peers: PeerTable, transfer: Transfer, peer: Peer | None, name: str, room: int
) -> Exception:
    if transfer.state == lib.KF_TOO_LARGE and (arrival := transfer.arrival()):
        return ValueError(
            f"the message {name!r} from {peers.by_number[arrival[1]].address} has {arrival[2]} "
            f"bytes, but into= holds {room}. Receive it again with a larger buffer."
        )
    if transfer.state in (lib.KF_TOO_LARGE, lib.KF_NO_MEMORY):
        return _memory_error(peers, transfer)
    return error_for(transfer.state, peer)


def _memory_error(peers: PeerTable, transfer: Transfer) -> MemoryError:
    if (arrival := transfer.arrival()) is None:
        return no_memory_for("a message")
    return no_memory_for(f"{arrival[2]} bytes from {peers.by_number[arrival[1]].address}")


def _timeout_error(
    transfer: Transfer, mode: int, peer: Peer | None, name: str, timeout: float
) -> TransportTimeoutError:
    address = peer and peer.address
    action, status, cause = f"pinging {address}", "", None
    if mode & lib.KF_RECEIVES:
        action = f"receiving {name!r} from {address or 'any peer'}"
        status = "No such message came. Does the sender use this name and kind?"
        if arrival := transfer.arrival():
            status = f"Only {arrival[3]} of {arrival[2]} bytes came."
    elif mode & lib.KF_SENDS:
        action = f"sending {name!r} to {address}"
        if transfer.is_offered and not transfer.sent:
            status = (
                "The peer never asked for the message. Does it receive with this name and kind?"
            )
    if peer and (report := (peer.real or peer).dial_report(mode)):
        status, cause = report
    error = TransportTimeoutError(f"{action} timed out after {timeout:g} s. {status}".rstrip())
    error.__cause__ = cause
    return error
