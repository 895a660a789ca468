"""What every kind of link must do with messages, on both loops."""

import asyncio
import random
import tracemalloc

import numpy as np
import pytest

from kungfu.transport import Kind, PeerGoneError, TransportError, TransportTimeoutError
from support.routers import on_each_loop, reserved_address, until

CHUNK, CREDIT_WINDOW, LARGEST_EAGER_MESSAGE = 1 << 20, 4 << 20, 256 << 10
LARGE = random.Random(0).randbytes(24 * CHUNK + 5)


@on_each_loop
async def test_every_size_arrives_in_order(routers):
    a, b = await routers.pair()
    edges = [16384 - 20, 32768, LARGEST_EAGER_MESSAGE, CHUNK]
    sizes = [0, 1, *(edge + step for edge in edges for step in (-1, 0, 1)), 5 * CHUNK + 3, 0, 2]
    sends = asyncio.gather(*(a.send(b.address, "x", LARGE[n % 7 :][:n]) for n in sizes * 2))
    for size in sizes:
        data = await b.recv(a.address, "x")
        assert type(data) is bytes
        assert data == LARGE[size % 7 :][:size]
    for size in sizes:
        into = bytearray(size + 1)
        assert len(await b.recv(a.address, "x", into=into)) == size
        assert into == LARGE[size % 7 :][:size] + b"\0"
    await sends


@on_each_loop
async def test_peers_kinds_and_names_are_separate(routers):
    everyone = [await routers.start() for _ in range(3)]
    names = ["", "grad/0", "权重 \n\0"]
    cases = [(s, r, k, n) for s in everyone for r in everyone for k in Kind for n in names]

    def text(sender, receiver, kind, name, turn):
        return f"{sender.address} {receiver.address} {kind} {name} {turn}".encode()

    # All at once, so that every pair dials from both ends.
    await asyncio.gather(
        *(
            s.send(r.address, n, text(s, r, k, n, turn), kind=k)
            for turn in range(3)
            for s, r, k, n in cases
        )
    )
    for s, r, k, n in reversed(cases):
        for turn in range(3):
            assert await r.recv(s.address, n, kind=k) == text(s, r, k, n, turn)


@on_each_loop
async def test_recv_any_and_ping(routers):
    a, b = await routers.pair()
    for sender in (b, a):
        await sender.send(a.address, "hello", sender.address.encode(), kind=Kind.CONTROL)
        assert 0 < await sender.ping(a.address) < 30
    for sender in (b, a):
        assert await a.recv_any("hello", kind=Kind.CONTROL) == (
            sender.address,
            sender.address.encode(),
        )
    got, _ = await asyncio.gather(a.recv_any("large"), b.send(a.address, "large", LARGE))
    assert got == (b.address, LARGE)


@on_each_loop
async def test_large_messages_cross_and_take_no_copy(routers):
    a, b = await routers.pair()
    sent, into = np.frombuffer(LARGE, np.uint8), np.zeros(len(LARGE), np.uint8)
    tracemalloc.start()
    try:
        *_, data = await asyncio.gather(
            a.send(b.address, "x", sent),
            b.send(a.address, "x", sent),
            a.recv(b.address, "x", into=into),
            b.recv(a.address, "x"),
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert data == into.tobytes() == LARGE
    assert peak < len(LARGE) + 6 * CHUNK


@on_each_loop
async def test_unclaimed_messages_are_bounded_and_block_no_other_name(routers):
    a, b = await routers.pair()
    size, count = 100_000, 120
    sends = [
        asyncio.create_task(a.send(b.address, "flood", LARGE[i:][:size])) for i in range(count)
    ]
    for payload in (b"small", LARGE[: 2 * CHUNK], b""):
        _, data = await asyncio.gather(a.send(b.address, "x", payload), b.recv(a.address, "x"))
        assert data == payload
    assert sum(send.done() for send in sends) == CREDIT_WINDOW // (size + 517)
    for i in range(count):
        assert await b.recv(a.address, "flood") == LARGE[i : i + size]
    await asyncio.gather(*sends)
    await b.send(a.address, "sync", b"")
    await a.recv(b.address, "sync")
    await a.send(b.address, "credit is back", LARGE[:size])


@on_each_loop
async def test_a_buffer_that_is_too_small_loses_nothing(routers):
    a, b = await routers.pair()
    for payload in (b"12345", LARGE[:CHUNK]):
        send = asyncio.create_task(a.send(b.address, "x", payload))
        for _ in range(2):  # Posted before the message comes, then after.
            with pytest.raises(ValueError, match=f"has {len(payload)} bytes, but into= holds 4"):
                await b.recv(a.address, "x", into=bytearray(4))
        assert await b.recv(a.address, "x") == payload
        await send


@on_each_loop
async def test_a_cancelled_receive_keeps_the_message_and_frees_the_buffer(routers):
    a, b = await routers.pair()
    await a.send(b.address, "connect", b"")
    for payload, turns in [(b"tiny", range(8)), (LARGE, [1, 3, 5, 7])]:
        for turn in turns:
            into = bytearray(len(payload))
            receive = asyncio.create_task(b.recv(a.address, "x", into=into))
            sends = asyncio.gather(a.send(b.address, "x", payload), a.send(b.address, "x", b"next"))
            for _ in range(turn):
                await asyncio.sleep(0)
            receive.cancel()
            await asyncio.wait([receive])
            frozen = bytes(into)
            assert (await b.recv(a.address, "x") if receive.cancelled() else into) == payload
            assert await b.recv(a.address, "x") == b"next"
            assert into == frozen
            await sends


@on_each_loop
async def test_a_cancelled_send_arrives_whole_or_not_at_all(routers):
    a, b = await routers.pair()
    outcomes = set()
    for turn in [1, 2, 3, 4, 5, 6, 8, None]:
        payload = bytearray(LARGE)
        receive = asyncio.create_task(b.recv(a.address, "x"))
        send = asyncio.create_task(a.send(b.address, "x", payload))
        for _ in range(turn or 0):
            await asyncio.sleep(0)
        if turn:
            send.cancel()
        await asyncio.wait([send])
        payload[:] = bytes(len(payload))
        await a.send(b.address, "x", b"next")
        first = await receive
        outcomes.add(len(first))
        if first != b"next":
            assert first == LARGE
            assert await b.recv(a.address, "x") == b"next"
        else:
            assert send.cancelled()
    assert outcomes == {4, len(LARGE)}


@on_each_loop
async def test_timeouts_say_what_was_missing_and_harm_nothing(routers):
    a, b = await routers.pair()
    await a.send(b.address, "connect", b"")
    with pytest.raises(TransportTimeoutError, match=f"'x' to {b.address}.*never asked"):
        await a.send(b.address, "x", LARGE, timeout=0.02)
    with pytest.raises(TransportTimeoutError, match=f"'x' from {a.address}.*No such message"):
        await b.recv(a.address, "x", kind=Kind.COLLECTIVE, timeout=0.02)
    with pytest.raises(TransportTimeoutError, match="any peer"):
        await b.recv_any("y", timeout=0)
    await a.send(b.address, "x", b"later")
    assert await b.recv(a.address, "x") == b"later"


@on_each_loop
async def test_a_late_peer_is_retried_for_every_kind(routers):
    a = await routers.start()
    with reserved_address(routers.next_host()) as late:
        with pytest.raises(TransportTimeoutError, match=f"{late} .Connection refused") as caught:
            await a.send(late, "x", b"never", timeout=0.3)
        assert isinstance(caught.value.__cause__, ConnectionRefusedError)
        sends = asyncio.gather(*(a.send(late, "x", kind.name.encode(), kind=kind) for kind in Kind))
        await asyncio.sleep(0.03)
        b = await routers.start(late)
    for kind in Kind:
        assert await b.recv(a.address, "x", kind=kind) == kind.name.encode()
    await sends


@on_each_loop
async def test_closing_delivers_what_was_sent_then_tells_the_peer(routers):
    a, b = await routers.pair()
    waiting = asyncio.create_task(b.recv(a.address, "never"))
    own = asyncio.create_task(a.recv_any("never"))
    unasked = asyncio.create_task(a.send(b.address, "unasked", LARGE))
    into = bytearray(len(LARGE))
    receive = asyncio.create_task(b.recv(a.address, "large", into=into))
    for kind in Kind:
        await a.send(b.address, "x", LARGE[:200_000], kind=kind)
    under_way = asyncio.create_task(a.send(b.address, "large", LARGE))
    await until(lambda: into[:16] == LARGE[:16])
    await a.close()
    await under_way
    assert await receive == LARGE
    for call in (own, unasked, a.ping(b.address)):
        with pytest.raises(TransportError, match="closed"):
            await call
    for call in (waiting, b.recv(a.address, "unasked"), b.send(a.address, "x", b"")):
        with pytest.raises(PeerGoneError, match="closed its router") as caught:
            await call
        assert caught.value.peer == a.address
    for kind in Kind:
        assert await b.recv(a.address, "x", kind=kind) == LARGE[:200_000]


@on_each_loop
async def test_mark_lost_keeps_what_was_sent_and_stops_dialling(routers):
    a, b = await routers.pair()
    await a.send(b.address, "x", b"read")
    await a.send(b.address, "x", b"in the socket")
    with reserved_address() as absent:
        calls = [
            b.recv(a.address, "never"),
            b.accept_lane(a.address, "never"),
            b.send(absent, "x", b""),
            b.open_lane(absent, "x"),
        ]
        pending = [asyncio.create_task(call) for call in calls]
        await asyncio.sleep(0)
        b.mark_lost(a.address, "rank 3 said so")
        b.mark_lost(absent, "rank 3 said so")
        for call in pending:
            with pytest.raises(PeerGoneError, match="rank 3 said so"):
                await call
    assert await b.recv(a.address, "x") == b"read"
    assert await b.recv(a.address, "x") == b"in the socket"
    for call in (b.recv(a.address, "x"), b.ping(a.address), b.open_lane(a.address, "x")):
        with pytest.raises(PeerGoneError):
            await call
    await until(lambda: len(asyncio.all_tasks()) == 1)


@on_each_loop
async def test_a_restarted_peer_is_a_fresh_one(routers):
    a, b = await routers.pair()
    await b.send(a.address, "x", b"first life")
    await b.close()
    with pytest.raises(PeerGoneError):
        await a.recv(b.address, "never")
    again = await routers.start(b.address)
    await again.send(a.address, "x", b"second life")
    assert [await a.recv(b.address, "x") for _ in range(2)] == [b"first life", b"second life"]
    await a.send(b.address, "x", b"welcome back")
    assert await again.recv(a.address, "x") == b"welcome back"


@on_each_loop
async def test_control_handlers_keep_each_senders_order(routers):
    a, b = await routers.pair()
    seen, release = [], asyncio.Event()

    async def slow(peer, data):
        if data == b"block":
            await release.wait()
        seen.append((peer, data))

    early = [b"block", LARGE[:CHUNK], b"third"]
    sends = asyncio.gather(*(b.send(a.address, "x", data, kind=Kind.CONTROL) for data in early))
    await b.ping(a.address)
    a.on_control("x", slow)
    await a.send(a.address, "x", b"passes", kind=Kind.CONTROL)
    await until(lambda: seen)
    release.set()
    await until(lambda: len(seen) == 4)
    await sends
    assert seen == [(a.address, b"passes"), *((b.address, data) for data in early)]

    a.on_control("x", lambda peer, data: seen.append(data))
    await b.send(a.address, "x", b"plain", kind=Kind.CONTROL)
    await until(lambda: seen[-1] == b"plain")
    a.on_control("x", None)
    await b.send(a.address, "x", b"kept", kind=Kind.CONTROL)
    await b.ping(a.address)
    assert await a.recv(b.address, "x", kind=Kind.CONTROL) == b"kept"

    a.on_control("stop", lambda peer, data: a.close())
    await b.send(a.address, "stop", b"", kind=Kind.CONTROL)
    with pytest.raises(PeerGoneError, match="closed its router"):
        await b.recv(a.address, "never")


@on_each_loop
async def test_closing_in_the_middle_of_a_dial_is_not_taken_for_a_crash(routers):
    b = await routers.start()
    for turns in range(16):
        a = await routers.start()
        await a.send(b.address, "x", b"sent")
        dialling = asyncio.create_task(a.ping(b.address))
        for _ in range(turns):
            await asyncio.sleep(0)
        await a.close()
        await asyncio.gather(dialling, return_exceptions=True)
        assert await b.recv(a.address, "x") == b"sent"
        with pytest.raises(PeerGoneError, match="closed its router"):
            await b.recv(a.address, "x")


@on_each_loop
async def test_a_timeout_blames_only_the_dial_that_the_call_needs(routers):
    a = await routers.start()
    with reserved_address("127.0.0.9") as unreachable:
        b = await routers.start(advertise=unreachable)
        await b.send(a.address, "connect", b"")
        calls = [
            a.ping(unreachable, timeout=0.3),
            a.open_lane(unreachable, "x", timeout=0.3),
            a.send(unreachable, "x", LARGE, timeout=0.2),
            a.recv(unreachable, "x", timeout=0.2),
        ]
        errors = await asyncio.gather(*calls, return_exceptions=True)
    reasons = ["refused", "refused", "never asked", "No such message"]
    assert [
        reason for reason, e in zip(reasons, errors, strict=True) if reason in str(e)
    ] == reasons
