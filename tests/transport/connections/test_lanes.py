"""What every kind of link must do with lanes, on both loops."""

import asyncio
import errno
import os
import random
import socket

import pytest

from kungfu.native import ffi, lib
from kungfu.transport import Kind, PeerGoneError, TransportTimeoutError
from kungfu.transport.connections import ByteStream, LaneAcceptor
from support.routers import on_each_loop


async def write(lane, data):
    while data:
        count = lib.kf_link_send(lane.link, ffi.from_buffer(data), len(data))
        assert count >= 0
        data = data[count:]
        await asyncio.sleep(0)


async def read(lane, size=None):
    """Reads `size` bytes, or else to the end."""
    data, block = bytearray(), bytearray(size or 1 << 18)
    while size is None or len(data) < size:
        room = len(block) if size is None else size - len(data)
        count = lib.kf_link_receive(lane.link, ffi.from_buffer(block), room)
        if count < 0:
            assert -count in (errno.EPIPE, errno.ECONNRESET)
            break
        data += block[:count]
        if count == 0:
            lib.kf_link_prepare_wait(lane.link, True, False)
            await asyncio.sleep(0.001)
    return bytes(data)


@on_each_loop
async def test_a_lane_carries_exactly_the_bytes_written(routers):
    a, b = await routers.pair()
    payload = random.Random(1).randbytes(3_000_000)
    for rings in (False, True):
        near = await a.open_lane(b.address, "x", kind=Kind.COLLECTIVE, rings=rings)
        await write(near, b"before the claim")
        far = await b.accept_lane(a.address, "x")
        assert (near.peer, far.peer) == (b.address, a.address)
        for lane in (near, far):
            assert lane.is_local == (routers.link in ("unix", "shm"))
            assert lane.has_rings == (rings and routers.link == "shm")
            assert not lane.socket.getblocking()
            assert not asyncio.get_running_loop().remove_reader(lane.socket.fileno())
        assert await read(far, 16) == b"before the claim"
        received = asyncio.create_task(read(near))
        await write(far, memoryview(payload))
        await far.finish(30)
        assert await received == payload
        near.close()
        near.close()
        assert lib.kf_link_send(near.link, b"x", 1) == -errno.EBADF


@on_each_loop
async def test_finishing_neither_waits_for_the_peer_nor_loses_data(routers):
    a, b = await routers.pair()
    near = await a.open_lane(b.address, "x", rings=True)
    far = await b.accept_lane(a.address, "x")
    await write(far, b"never read")
    await write(near, b"last words" * 2000)
    await asyncio.wait_for(near.finish(1000), 30)
    for _ in range(3):  # Over TCP, these draw a reset.
        lib.kf_link_send(far.link, b"too late", 8)
        await asyncio.sleep(0.005)
    assert await read(far) == b"last words" * 2000


@on_each_loop
async def test_callbacks_get_early_and_later_lanes(routers):
    a, b = await routers.pair()
    got = []
    await a.open_lane(b.address, "x")
    await a.open_lane(b.address, "other")
    b.on_lane("x", got.append)
    await b.open_lane(b.address, "x")
    assert [lane.peer for lane in got] == [a.address, b.address]
    b.on_lane("x", None)
    with pytest.raises(TransportTimeoutError, match="did not open"):
        await b.accept_lane(a.address, "x", timeout=0.01)
    await a.open_lane(b.address, "x")
    await a.close()
    b.mark_lost(a.address, "it left")
    for name in ("x", "other"):
        assert await read(await b.accept_lane(a.address, name)) == b""
    with pytest.raises(PeerGoneError):
        await b.accept_lane(a.address, "x")
    assert len(got) == 2


@on_each_loop
async def test_cancelling_at_any_moment_leaks_nothing_and_loses_no_lane(routers):
    a, b = await routers.pair()
    for turns in range(24):
        accepting = asyncio.create_task(b.accept_lane(a.address, f"kept {turns}"))
        kept = asyncio.create_task(a.open_lane(b.address, f"kept {turns}"))
        dropped = asyncio.create_task(a.open_lane(b.address, "dropped", rings=True))
        for _ in range(turns):
            await asyncio.sleep(0)
        accepting.cancel()
        dropped.cancel()
        await asyncio.wait([accepting, dropped])
        await write(await kept, b"k")
        retry = b.accept_lane(a.address, f"kept {turns}") if accepting.cancelled() else accepting
        assert await read(await retry, 1) == b"k"


@pytest.mark.parametrize("routers", ["shm"], indirect=True)
@on_each_loop
async def test_unclaimed_lanes_are_bounded_but_an_awaited_one_gets_in(routers, monkeypatch):
    monkeypatch.setattr(LaneAcceptor, "most_unclaimed", 2)
    a, b = await routers.pair()
    for _ in range(2):
        await a.open_lane(b.address, "x")
    third = asyncio.create_task(a.open_lane(b.address, "x"))
    await asyncio.gather(b.accept_lane(a.address, "y"), a.open_lane(b.address, "y"))
    await asyncio.sleep(0.05)
    assert not third.done()
    await b.accept_lane(a.address, "x")
    await third


@pytest.mark.parametrize("routers", ["shm"], indirect=True)
@pytest.mark.parametrize("failing_end", ["dialler", "acceptor"])
@on_each_loop
async def test_both_ends_fall_back_when_one_has_no_memory(
    routers, failing_end, monkeypatch, caplog
):
    map_rings = ByteStream.map_rings

    def no_memory(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if failing_end == "dialler":
        monkeypatch.setattr(os, "ftruncate", no_memory)
    else:
        failing = lambda self, fd, side: (no_memory if side else map_rings)(self, fd, side)  # noqa: E731
        monkeypatch.setattr(ByteStream, "map_rings", failing)
    a, b = await routers.pair()
    near = await a.open_lane(b.address, "x", rings=True)
    far = await b.accept_lane(a.address, "x")
    assert near.is_local and not near.has_rings and not far.has_rings
    await write(near, b"plain")
    assert far.socket.recv(16) == b"plain"
    await a.send(b.address, "x", b"message")
    assert await b.recv(a.address, "x") == b"message"
    assert caplog.text.count("no shared memory") == 1


@pytest.mark.parametrize("routers", ["shm"], indirect=True)
@on_each_loop
async def test_a_local_lane_passes_descriptors(routers):
    a, b = await routers.pair()
    near = await a.open_lane(b.address, "x")
    with open(__file__, "rb") as file:
        socket.send_fds(near.socket, [b"!"], [file.fileno()])
    _, (fd,), _, _ = socket.recv_fds((await b.accept_lane(a.address, "x")).socket, 1, 1)
    with open(fd, "rb") as file:
        assert file.read(7) == b'"""What'


@pytest.mark.parametrize("routers", ["tcp"], indirect=True)
@on_each_loop
async def test_only_control_lanes_may_time_out_a_peer_that_is_not_reading(routers):
    a, b = await routers.pair()
    for kind in Kind:
        lanes = [await a.open_lane(b.address, "x", kind=kind), await b.accept_lane(a.address, "x")]
        for sock in (lane.socket for lane in lanes):
            assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            user_timeout = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
            assert bool(user_timeout) == (kind is Kind.CONTROL)
