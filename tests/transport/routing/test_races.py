"""Cancellations, restarts and closes that fall in the middle of other work."""

import asyncio
import contextlib
import ctypes
import errno
import mmap
import os
import random
import socket

import pytest

from kungfu.native import lib
from kungfu.transport import (
    Kind,
    PeerGoneError,
    TransportError,
    TransportTimeoutError,
    split_address,
)
from kungfu.transport.routing import peers_of
from support.routers import on_each_loop, only, reserved_address, turns, until

CHUNK, LARGEST_EAGER_MESSAGE = 1 << 20, 256 << 10
NOISE = random.Random(0).randbytes(4 * CHUNK)
SIZES = [0, 100, 40_000, LARGEST_EAGER_MESSAGE - 4, LARGEST_EAGER_MESSAGE, 3 * CHUNK]


def channels(router, other):
    return peers_of(router).get(other.address).channels


async def interrupt(chance, call):
    """The result of `call(timeout)`, or None if it was cancelled or timed out on the way."""
    task = asyncio.create_task(call(chance.choice([None, None, 0, 0.001])))
    if chance.random() < 0.4:
        await turns(chance.randrange(6))
        task.cancel()
    with contextlib.suppress(asyncio.CancelledError, TransportTimeoutError):
        return [await task]


async def converse(chance, sender, receiver, name, kind):
    """Whatever is interrupted, the rest arrives once, whole and in order."""
    sizes, confirmed, received = [chance.choice(SIZES) for _ in range(16)], [], []

    def payload(number):
        return number.to_bytes(4) + NOISE[number : number + sizes[number]]

    async def send():
        for number in range(len(sizes)):
            buffer = bytearray(payload(number))
            if await interrupt(
                chance,
                lambda t, data=buffer: sender.send(
                    receiver.address, name, data, kind=kind, timeout=t
                ),
            ):
                confirmed.append(number)
            buffer[:] = bytes(len(buffer))
        await sender.send(receiver.address, name, b"", kind=kind)

    async def receive():
        buffer = bytearray(max(SIZES) + 4)
        while True:
            into = chance.choice([None, buffer])
            outcome = await interrupt(
                chance,
                lambda t, into=into: receiver.recv(
                    sender.address, name, kind=kind, into=into, timeout=t
                ),
            )
            if outcome and not outcome[0]:
                return
            if outcome:
                received.append(int.from_bytes(outcome[0][:4]))
                assert bytes(outcome[0]) == payload(received[-1])
            buffer[:] = bytes(len(buffer))

    await asyncio.gather(send(), receive())
    assert received == sorted(set(received))
    assert set(confirmed) <= set(received)


@on_each_loop
async def test_random_interruptions_from_the_first_dial_on_lose_nothing(routers):
    chance = random.Random(routers.link)
    a, b = await routers.pair()
    await asyncio.gather(
        *(
            converse(chance, sender, receiver, name, kind)
            for sender, receiver in [(a, b), (b, a)]
            for name, kind in [("x", Kind.PEER_TO_PEER), ("y", Kind.PEER_TO_PEER)]
        ),
        converse(chance, a, b, "x", Kind.COLLECTIVE),
        converse(chance, a, a, "x", Kind.COLLECTIVE),
    )


@on_each_loop
async def test_a_close_at_any_moment_delivers_every_send_that_returned(routers):
    chance = random.Random(routers.link)
    for moment in (0, 2, 5, 9, 14, 20, 30):
        a, b = await routers.pair()
        payloads = [NOISE[: chance.choice(SIZES)] for _ in range(6)]
        kinds = [Kind.COLLECTIVE, Kind.PEER_TO_PEER] * 3
        await a.ping(b.address)
        flows = list(enumerate(zip(payloads, kinds, strict=True)))
        calls = asyncio.gather(
            *(a.send(b.address, str(n), data, kind=kind) for n, (data, kind) in flows),
            *(b.recv(a.address, str(n), kind=kind) for n, (_, kind) in flows),
            *(b.send(a.address, "back", data, kind=kind) for _, (data, kind) in flows),
            return_exceptions=True,
        )
        await turns(moment)
        await a.close()
        outcomes = await calls
        for payload, sent, received in zip(payloads, outcomes[:6], outcomes[6:12], strict=True):
            if sent is None:
                assert received == payload
            else:
                assert isinstance(sent, TransportError)
                assert "closed its router" in str(received)
        await b.close()


@on_each_loop
async def test_a_peer_known_only_by_its_lanes_may_restart(routers):
    a, b = await routers.pair()
    (await a.open_lane(b.address, "x")).close()
    await b.close()
    again = await routers.start(b.address)
    await asyncio.gather(*(a.send(b.address, "x", kind.name.encode(), kind=kind) for kind in Kind))
    for kind in Kind:
        assert await again.recv(a.address, "x", kind=kind) == kind.name.encode()
    await again.ping(a.address)


@only("tcp", "shm")
@on_each_loop
async def test_dials_that_reach_a_restarted_peer_do_not_tell_it_goodbye(routers):
    a, b = await routers.pair()
    (await a.open_lane(b.address, "x")).close()
    await b.close()
    again = await routers.start(b.address)
    calls = [asyncio.create_task(a.send(b.address, "x", b"", kind=kind)) for kind in Kind]
    # Until a dial has connected, and its handshake has yet to tell who is there.
    while not any(peers_of(a).get(b.address).dial_report(kind) for kind in Kind):
        await turns(1)
    a.mark_lost(b.address, "news of its first life came late")
    await asyncio.gather(*calls, return_exceptions=True)
    for kind in Kind:
        await a.send(b.address, "y", b"there", kind=kind)
        await again.send(a.address, "y", await again.recv(a.address, "y", kind=kind), kind=kind)
        assert await a.recv(b.address, "y", kind=kind) == b"there"


@only("tcp")
@on_each_loop
async def test_a_failed_dial_spares_sends_on_the_connection_that_the_peer_made(routers):
    a, loop = await routers.start(), asyncio.get_running_loop()
    with socket.create_server(("127.0.0.9", 0)) as server:
        server.setblocking(False)
        b = await routers.start(advertise=f"127.0.0.9:{server.getsockname()[1]}")
        send = asyncio.create_task(a.send(b.address, "x", NOISE))
        with (await loop.sock_accept(server))[0] as dialled:
            await b.send(a.address, "connect", b"")
            dialled.send(b"HTTP/1.1 400 Bad Request\r\n")
            with contextlib.suppress(ConnectionResetError):
                while await loop.sock_recv(dialled, 4096):
                    pass
        assert await b.recv(a.address, "x", timeout=5) == NOISE
        await send


@on_each_loop
async def test_a_failed_write_ends_the_connection_at_both_ends(routers):
    a, b = await routers.pair(timeout=5)
    await a.send(b.address, "connect", b"")
    # Each kind of link fails in its own way, with its socket still open.
    code = {"unix": errno.EFAULT, "shm": errno.EPROTO}.get(routers.link, errno.ENOBUFS)
    payload = mmap.mmap(-1, 4 * CHUNK)
    for channel in channels(a, b):
        if code == errno.EFAULT:
            page = ctypes.byref(ctypes.c_char.from_buffer(payload, CHUNK // 2))
            assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, 0) == 0
        elif code == errno.EPROTO:
            channel.stream.link.sent += 1 << 40
        else:
            lib.kf_link_fail(channel.stream.link, code)
    sent, received = await asyncio.gather(
        a.send(b.address, "x", payload), b.recv(a.address, "x"), return_exceptions=True
    )
    assert isinstance(sent, PeerGoneError)
    assert os.strerror(code) in str(sent)
    assert isinstance(received, PeerGoneError)


@only("shm")
@on_each_loop
async def test_a_handler_that_awaits_something_cancelled_gets_its_next_message(routers, caplog):
    a, b = await routers.pair()
    seen, cancelled = [], asyncio.Future()
    cancelled.cancel()

    async def handler(peer, data):
        seen.append(data)
        if data == b"first":
            await cancelled

    for data in (b"first", b"second"):
        await b.send(a.address, "x", data, kind=Kind.CONTROL)
    await b.ping(a.address)
    a.on_control("x", handler)
    await until(lambda: seen == [b"first", b"second"])
    assert "the handler for 'x' failed" in caplog.text
    caplog.get_records("call").clear()


@only("tcp")
@on_each_loop
async def test_a_receive_from_an_alias_is_still_watched_when_a_lane_resolves_it(routers):
    a = await routers.start("127.0.0.2:0")
    with reserved_address() as address:
        alias = f"localhost:{split_address(address)[1]}"
        waiting = asyncio.create_task(a.recv(alias, "never", timeout=5))
        await asyncio.sleep(0.3)
        b = await routers.start(address)
        (await a.open_lane(alias, "x")).close()
        # Both ends of the watch.
        await until(lambda: channels(a, b) and channels(b, a))
        await b.close()
        with pytest.raises(PeerGoneError):
            await waiting
