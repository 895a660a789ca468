"""The steps of sends and receives. Each posts at its first step, which keeps the calls' order."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kungfu.collective._errors import MismatchError
from kungfu.collective.p2p._buffers import LARGEST_COPIED, ReceiveBuffer, SendBuffer
from kungfu.collective.p2p._call import AWAITED, BLOCKING, WITH_HANDLE, PeerCall, Steps
from kungfu.collective.p2p._notes import OBJECT, Note, parse_note
from kungfu.collective.p2p._routes import Route
from kungfu.native import TRANSFERRED, Transfer, lib
from kungfu.native.limits import no_memory_for
from kungfu.transport.arrays import to_numpy, to_torch

UNATTENDED, _HELD, _COPIES = int(lib.KF_UNATTENDED), int(lib.KF_HELD), int(lib.KF_COPIES)
# By form. A call with a handle has nobody to ask for a buffer, and only an awaited one can be
# cancelled between its message's arrival and its taking.
_RECEIVE_OPTIONS = {
    BLOCKING: lib.KF_ASKS_BUFFER,
    WITH_HANDLE: UNATTENDED,
    AWAITED: UNATTENDED | lib.KF_ASKS_BUFFER | lib.KF_UNTIL_TAKEN,
}
# Posts a send. Returns it if it must be waited for, and the steps that come before that.
Sender = Callable[[PeerCall[Any], SendBuffer], tuple[Transfer | None, Steps[None]]]
_STILL_THERE = "The message is still there: receive it with"


class WaitingMessage(NamedTuple):
    """What `probe` has found. A message from `send_object` has the dtype `object`."""

    source: int
    dtype: Any
    shape: tuple[int, ...]


def post_send(
    call: PeerCall[Any], source: SendBuffer, options: int = 0, text: bytes = b""
) -> Transfer:
    """If the array is on a GPU, the transfer only holds its place, and `load` must follow."""
    if call.form != BLOCKING:
        options |= UNATTENDED
    if source.mirror is not None:
        options |= _HELD
    elif options & UNATTENDED and source.nbytes <= LARGEST_COPIED and not source.is_copy:
        options |= _COPIES
    note = source.spelling + call.calls.routes.note_ends[source.is_tensor] + text
    return call.post(call.route, options, source.memory, note)


def load(call: PeerCall[Any], transfer: Transfer, source: SendBuffer) -> Steps[None]:
    call.has_urgent_step = True
    yield from source.load()
    transfer.release()
    call.has_urgent_step = False


def finish(transfer: Transfer) -> Steps[None]:
    """Waits for a send or a ping."""
    yield transfer
    if transfer.state != TRANSFERRED:
        raise no_memory_for("a message")


def send(call: PeerCall[None], source: SendBuffer, text: bytes = b"") -> Steps[None]:
    transfer = post_send(call, source, 0, text)
    if source.mirror is not None:
        yield from load(call, transfer, source)
    yield from finish(transfer)


def send_bytes(call: PeerCall[None], data: bytes) -> Steps[None]:
    yield from finish(call.post(call.route, UNATTENDED * (call.form != BLOCKING), data, b""))


def ping(call: PeerCall[float]) -> Steps[float]:
    transfer = call.post(call.route, UNATTENDED * (call.form != BLOCKING), None, b"")
    yield from finish(transfer)
    return transfer.ping_ns / 1e9


def post_receive(call: PeerCall[Any], route: Route, target: ReceiveBuffer) -> Transfer:
    options = _RECEIVE_OPTIONS[call.form]
    # A small message needs no answer, so it can lie in the link until its receive is waited for.
    if call.form == WITH_HANDLE and target.out and target.out.nbytes <= LARGEST_COPIED:
        options = 0
    return call.post(route, options, target.memory, target.spelling)


def note_of(call: PeerCall[Any], transfer: Transfer) -> tuple[int, Note] | None:
    """The number and note of a receive's message, unless that has just been withdrawn."""
    if (arrival := transfer.arrival()) is None:
        return None
    number, _, nbytes, _, note = arrival
    return number, parse_note(note, nbytes, call.calls.routes.size)


def fill(call: PeerCall[Any], transfer: Transfer, target: ReceiveBuffer) -> Steps[Note | None]:
    """Waits until the message is in `target`, or returns the note of one that does not fit."""
    supplied = None
    while True:
        yield transfer
        state = transfer.state
        if state == TRANSFERRED and target.out is not None:
            return None
        found = note_of(call, transfer)
        if state == lib.KF_NO_MEMORY or (found is None and state == lib.KF_WRONG_NOTE):
            raise no_memory_for(found[1] if found else "a message")
        if found is None:
            continue
        number, note = found
        if state == lib.KF_WRONG_NOTE:
            return note
        if (
            call.form == WITH_HANDLE
            and math.prod(note.shape) * note.dtype.itemsize > LARGEST_COPIED
        ):
            target.expect_in_place(note)
            return None
        if number != supplied:
            supplied = number if transfer.supply(number, target.allocate(note)) else None
        if number == supplied and state == TRANSFERRED:
            return None


def mismatch(note: Note, target: ReceiveBuffer) -> MismatchError:
    if note.sort == OBJECT:
        return MismatchError(f"rank {note.rank} sent an object. {_STILL_THERE} recv_object.")
    if target.out is None:
        return MismatchError(f"rank {note.rank} sent {note}, not an object. {_STILL_THERE} recv.")
    return MismatchError(
        f"rank {note.rank} sent {note}, but out is {target.out}. "
        f"{_STILL_THERE} an out of that dtype and shape, or none."
    )


def receive(call: PeerCall[Any], target: ReceiveBuffer) -> Steps[Any]:
    """Gives the array, and before it the sender's rank if the route is for any."""
    transfer = post_receive(call, call.route, target)
    if (note := (yield from fill(call, transfer, target))) is not None:
        raise mismatch(note, target)
    found = note_of(call, transfer) if call.route.rank is None else None
    if target.mirror is not None:
        # If this is interrupted, the next receive gets the array instead.
        yield from target.store()
    if target.out is None:
        target.take(transfer)
    result = target.result()
    transfer.take()  # Only now, so that an interrupted copy to `out` loses nothing.
    return result if found is None else (found[1].rank, result)


def begin_send(call: PeerCall[Any], source: SendBuffer) -> tuple[Transfer, Steps[None]]:
    """The send of an exchange, which must move while its caller waits for the receive."""
    transfer = post_send(call, source, UNATTENDED)
    return transfer, load(call, transfer, source)


def exchange(
    call: PeerCall[Any], source: SendBuffer, inward: Route, target: ReceiveBuffer, send: Sender
) -> Steps[Any]:
    """Sends and receives at once."""
    sent, sending = send(call, source)
    received = post_receive(call, inward, target)
    yield from sending
    if (note := (yield from fill(call, received, target))) is None:
        target.take(received)
    if sent is not None:
        yield from finish(sent)
    if note is not None:
        raise mismatch(note, target)
    # Only now, because it may write to the memory that was being sent.
    yield from target.store()
    return target.result()


def probe(call: PeerCall[WaitingMessage | None]) -> Steps[WaitingMessage | None]:
    rank = call.route.rank
    # Asked first: what a rank sent has been read by the time that it counts as gone.
    departure = call.calls.departure(None if rank is None else {rank}, -math.inf)
    yield (transfer := call.post(call.route, 0, None, b""))
    if (found := note_of(call, transfer)) is None:
        if departure is not None:
            raise departure
        return None
    note = found[1]
    if note.sort == OBJECT:
        return WaitingMessage(note.rank, np.dtype(object), ())
    dtype = (note.is_tensor and to_torch(note.dtype)) or to_numpy(note.dtype)
    return WaitingMessage(note.rank, dtype, note.shape)
