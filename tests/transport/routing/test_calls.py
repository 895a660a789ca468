"""Calls and streams, on every kind of link and on both loops."""

import asyncio
import random
import time
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from kungfu.transport import (
    NoHandlerError,
    PeerGoneError,
    RemoteError,
    TransportError,
    TransportTimeoutError,
    time_left,
)
from kungfu.transport.routing import peers_of
from support.routers import on_each_loop, only, reserved_address, turns, unclaimed_bytes, until

MIB = 1 << 20
NOISE = random.Random(0).randbytes(4 * MIB)
SIZES = [0, 64, 16384, 16385, 256 << 10, (256 << 10) + 1, 3 * MIB]


def echo(peer, data):
    return data


async def echo_later(peer, data):
    await asyncio.sleep(0)
    return data


class Blocked:
    """A handler that waits until it is let go, and notes what happens to it."""

    def __init__(self):
        self.release, self.began, self.cancelled = asyncio.Event(), [], []

    async def __call__(self, peer, data):
        self.began.append(data)
        try:
            await self.release.wait()
        except asyncio.CancelledError:
            self.cancelled.append(data)
            raise
        return data


def same(a, b):
    if isinstance(a, list):
        return isinstance(b, list) and len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, np.ndarray):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    return type(a) is type(b) and a == b


@on_each_loop
async def test_payloads_arrive_as_they_were_sent(routers):
    server, client = await routers.pair()
    server.serve("plain", echo), server.serve("async", echo_later), client.serve("back", echo)
    grid = np.frombuffer(NOISE, np.int32).reshape(1024, -1)
    arrays = [grid, grid.T, grid[:0], grid[0, :4].astype(ml_dtypes.bfloat16), np.array(1.5)]
    payloads = [None, [], *(NOISE[:size] for size in SIZES), *arrays, [NOISE[:9000]] * 40]
    for payload in [*payloads, [*arrays, b"", NOISE]]:
        for name in ("plain", "async"):
            assert same(payload, await client.call(server.address, name, payload))
    assert await server.call(client.address, "back", (bytearray(b"a"), memoryview(b"b"))) == [
        b"a",
        b"b",
    ]
    assert (await client.call(server.address, "plain", grid[0])).flags.writeable
    assert await server.call(server.address, "plain", 2.5) == 2.5


@only("shm")
@on_each_loop
async def test_tensors_arrive_as_tensors(routers):
    import torch

    server, client = await routers.pair()
    server.serve("double", lambda peer, tensors: [2 * x for x in tensors])
    sent = [torch.randn(300, 700, requires_grad=True).T, torch.randn(5).bfloat16()]
    for ours, theirs in zip(sent, await client.call(server.address, "double", sent), strict=True):
        assert theirs.dtype == ours.dtype and torch.equal(theirs, 2 * ours)


@on_each_loop
async def test_large_parts_are_not_copied(routers):
    server, client = await routers.pair()
    parts = [np.full(8 * MIB, 7, np.uint8), bytearray(8 * MIB)]
    server.serve("x", echo)
    await client.call(server.address, "x")
    tracemalloc.start()
    try:
        array, data = await client.call(server.address, "x", parts)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(array, parts[0]) and data == parts[1]
    assert peak < 33 * MIB  # The server's and the reply.


@on_each_loop
async def test_many_calls_are_answered_in_any_order(routers):
    server, client = await routers.pair()
    gates = [asyncio.Event() for _ in range(1001)]

    async def last_first(peer, data):
        await gates[(number := int(data)) + 1].wait()
        gates[number].set()
        return data

    server.serve("x", last_first)
    gates[-1].set()
    calls = [client.call(server.address, "x", b"%d" % number) for number in range(1000)]
    assert await asyncio.gather(*calls) == [b"%d" % number for number in range(1000)]


@only("shm")
@on_each_loop
async def test_errors_are_typed_and_harm_nothing(routers):
    server, client = await routers.pair()
    with pytest.raises(NoHandlerError, match="serves nothing"):
        await client.call(server.address, "x", NOISE)

    class Odd(BaseException):
        def __reduce__(self):
            raise AssertionError("pickled")

    def raises(peer, data):
        raise Odd("no \ud800 luck")

    async def awaits_something_cancelled(peer, data):
        (future := asyncio.Future()).cancel()
        await future

    def yields(peer, data):
        yield b""

    cases = {
        raises: ("Odd", "no ? luck"),
        awaits_something_cancelled: ("CancelledError", ""),
        (lambda peer, data: "text"): ("TypeError", "cannot send a str"),
        (lambda peer: None): ("TypeError", "takes 1 positional"),
        yields: ("TypeError", "router.stream"),
    }
    for handler, (type_name, text) in cases.items():
        server.serve("x", handler)
        for payload in (b"", NOISE):
            with pytest.raises(RemoteError, match=f"'x' at {server.address} raised") as caught:
                await client.call(server.address, "x", payload)
            assert caught.value.type_name == type_name and text in caught.value.text
            assert "Traceback" in caught.value.__notes__[0]
    server.serve("x", None), server.serve("echo", echo)
    for call, error, text in [
        (client.call(server.address, "x"), NoHandlerError, "serves 'echo'"),
        (client.call(server.address, "echo", {"a": 1}), TypeError, "cannot send a dict"),
        (client.call(server.address, "echo", [NOISE, None]), TypeError, "NoneType"),
        (client.call(server.address, "echo", [b""] * 65537), ValueError, "65536 parts"),
        (client.call(server.address, "echo", np.array([object()])), TypeError, "references"),
        (client.call(server.address, b"echo"), TypeError, "name must be"),
        (client.call(server.address, "echo", timeout=-1), ValueError, "timeout="),
    ]:
        with pytest.raises(error, match=text):
            await call
    with pytest.raises(TypeError, match="a handler is a function"):
        server.serve("x", 3)
    assert await client.call(server.address, "echo", b"fine") == b"fine"
    assert unclaimed_bytes(server) == unclaimed_bytes(client) == 0


@on_each_loop
async def test_deadlines_and_cancellation_reach_the_handler(routers):
    server, client = await routers.pair()
    server.serve("x", blocked := Blocked())
    server.serve("left", lambda peer, data: time_left())
    assert 0 < await client.call(server.address, "left", timeout=20) <= 20
    assert time_left() == float("inf")

    call = asyncio.create_task(client.call(server.address, "x", b"cancelled"))
    await until(lambda: blocked.began)
    call.cancel()
    await until(lambda: blocked.cancelled == [b"cancelled"])
    with pytest.raises(TransportTimeoutError, match=f"calling 'x' at {server.address} timed out"):
        await client.call(server.address, "x", b"late", timeout=0.05)
    await until(lambda: blocked.cancelled == blocked.began)

    call = asyncio.create_task(client.call(server.address, "x", b"orphan"))
    await until(lambda: b"orphan" in blocked.began)
    await client.close()
    with pytest.raises(TransportError, match="closed during the call"):
        await call
    await until(lambda: blocked.cancelled == blocked.began)


@only("shm")
@on_each_loop
async def test_a_call_that_expires_behind_a_slow_handler_does_not_run(routers):
    server, client = await routers.pair()
    ran = []
    server.serve("x", lambda peer, data: (ran.append(data), time.sleep(0.1 * (data == b"slow")))[0])
    await client.call(server.address, "x", b"first")
    calls = [client.call(server.address, "x", *each) for each in [(b"slow",), (b"stale", 0.05)]]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    await client.call(server.address, "x", b"last")
    assert isinstance(outcomes[1], TransportTimeoutError) and ran == [b"first", b"slow", b"last"]


@only("shm")
@on_each_loop
async def test_a_call_to_an_absent_server_is_retried_and_never_runs_late(routers):
    client, ran = await routers.start(), []
    with reserved_address() as late:
        with pytest.raises(TransportTimeoutError, match=r"calling 'x'.*refused"):
            await client.call(late, "x", b"given up", timeout=0.1)
        call = asyncio.create_task(client.call(late, "x", b"patient"))
        await asyncio.sleep(0.02)
        (await routers.start(late)).serve("x", lambda peer, data: ran.append(data))
    assert await call is None and ran == [b"patient"]


@only("tcp", "shm")
@on_each_loop
async def test_a_slow_server_pushes_back_on_that_name_alone(routers):
    server, client = await routers.pair()
    server.serve("echo", echo)
    for payload, count, most in [(b"", 3000, 1024), (NOISE, 24, 16)]:
        server.serve("x", blocked := Blocked())
        calls = asyncio.gather(*(client.call(server.address, "x", payload) for _ in range(count)))
        await until(lambda: len(blocked.began) >= most)  # noqa: B023
        with pytest.raises(TransportTimeoutError, match="never sent"):
            await client.call(server.address, "x", timeout=0.02)
        assert await client.call(server.address, "echo", NOISE) == NOISE
        assert len(blocked.began) == most
        blocked.release.set()
        assert await calls == [payload] * count


@only("shm")
@on_each_loop
async def test_calls_that_are_given_up_count_until_their_handlers_end(routers):
    server, client = await routers.pair()
    release, began = asyncio.Event(), []

    async def stubborn(peer, data):
        began.append(None)
        try:
            await release.wait()
        finally:
            await release.wait()

    server.serve("x", stubborn)
    calls = asyncio.gather(*(client.call(server.address, "x") for _ in range(1024)))
    await until(lambda: len(began) == 1024)
    calls.cancel()
    with pytest.raises(TransportTimeoutError, match="never sent"):
        await client.call(server.address, "x", timeout=0.05)
    release.set()
    await client.call(server.address, "x")
    assert len(began) == 1025 and calls.exception()


@on_each_loop
async def test_streams(routers):
    server, client = await routers.pair()
    made, closed = [], []

    async def reusing(peer, data):
        buffer = np.empty(int(data), np.uint8)
        try:
            for number in range(int(1e9)):
                buffer[:] = number % 256
                made.append(number)
                yield buffer
        finally:
            closed.append(True)

    def failing(peer, data):
        yield from (b"a", None, [b"b"])
        raise KeyError("c")

    server.serve("x", reusing), server.serve("failing", failing), server.serve("echo", echo)
    for size, count in [(8, 3000), (100_000, 100), (5 * MIB, 3)]:
        made.clear(), closed.clear()
        stream = client.stream(server.address, "x", size)
        for number in range(count):
            assert np.array_equal(await anext(stream), np.full(size, number % 256))
        # A reader that pauses holds up neither other calls nor more than 4 MiB.
        for _ in range(10):
            assert await client.call(server.address, "echo", b"x") == b"x"
        assert len(made) <= count + 1 + 4 * MIB // (size + 4096)
        del stream  # As `break` does.
        await until(lambda: closed)

    got = []
    with pytest.raises(RemoteError, match="KeyError: 'c'"):
        async for item in client.stream(server.address, "failing"):
            got.append(item)
    assert got == [b"a", None, [b"b"]]
    assert [item async for item in client.stream(server.address, "echo", b"one")] == [b"one"]
    with pytest.raises(TransportTimeoutError, match="calling 'x'"):
        async for _ in client.stream(server.address, "x", 100_000, timeout=0.05):
            pass
    await until(lambda: unclaimed_bytes(client) == 0)


@only("tcp", "shm")
@on_each_loop
async def test_a_stream_that_lacks_credit_is_whole_when_its_server_closes(routers):
    server, client = await routers.pair()
    done, got = asyncio.Event(), []

    def items(peer, data):
        yield from (bytes([number]) * 10_000 for number in range(50))
        done.set()

    async def close_when_done():
        await done.wait()
        await server.close()

    server.serve("x", items)
    # These leave credit for the end of the stream, but for none of its items.
    for _ in range(16):
        await server.send(client.address, "unclaimed", bytes(261_400))
    closing = asyncio.create_task(close_when_done())
    async for item in client.stream(server.address, "x"):
        got.append(item[0])
    await closing
    assert got == list(range(50))


@on_each_loop
async def test_interrupted_calls_run_at_most_once_and_leave_nothing(routers):
    chance, ran = random.Random(routers.link), []
    a, b = await routers.pair()

    async def handler(peer, data):
        number, noise = data
        ran.append(int(number))
        assert noise == NOISE[: len(noise)]
        await turns(chance.randrange(4))
        return data

    async def one(router, peer, number):
        buffer = bytearray(NOISE[: chance.choice(SIZES)])
        timeout = chance.choice([None, None, 0, 0.001, 0.01])
        task = asyncio.create_task(router.call(peer.address, "x", [number, buffer], timeout))
        if chance.random() < 0.4:
            await turns(chance.randrange(8))
            task.cancel()
        try:
            assert await task == [number, buffer] and number in ran
        except (asyncio.CancelledError, TransportTimeoutError):
            pass
        buffer[:] = bytes(len(buffer))

    async def many(router, peer, first):
        router.serve("x", handler)
        for number in range(first, first + 25):
            await one(router, peer, number)

    await asyncio.gather(*(many(*chance.sample([a, b], 2), 25 * n) for n in range(8)))
    assert len(set(ran)) == len(ran) > 20
    await until(lambda: len(asyncio.all_tasks()) == 1)
    await until(lambda: unclaimed_bytes(a) == unclaimed_bytes(b) == 0)
    # The receive of each router's envelopes.
    await until(lambda: [len(peers_of(each).mailbox._watchers) for each in (a, b)] == [1, 1])


@on_each_loop
async def test_closing_delivers_returned_replies_and_fails_the_rest(routers):
    server, client = await routers.pair()
    done = asyncio.Event()
    server.serve("last", lambda peer, data: done.set() or [NOISE, NOISE])
    server.serve("x", blocked := Blocked())
    open_call = asyncio.create_task(client.call(server.address, "x", b""))
    await until(lambda: blocked.began)
    last = asyncio.create_task(client.call(server.address, "last"))
    await done.wait()
    await server.close()
    assert await last == [NOISE, NOISE] and blocked.cancelled
    with pytest.raises(PeerGoneError, match="closed its router"):
        await open_call

    server = await routers.start()
    server.serve("stop", lambda peer, data: server.close())
    with pytest.raises(PeerGoneError, match="closed its router"):
        await client.call(server.address, "stop")
