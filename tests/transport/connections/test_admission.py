"""Who gets in: secrets, versions, certificates and outsiders."""

import asyncio
import contextlib
import dataclasses
import datetime
import socket
import struct
import tracemalloc

import pytest
import trustme

from kungfu.transport import HandshakeError, Router, TransportError, split_address
from kungfu.transport.addresses import unix_endpoint
from kungfu.transport.connections import MOST_AWAITING_HELLO
from support.routers import make_tls, on_each_loop, until

between_hosts = pytest.mark.parametrize("routers", ["tcp"], indirect=True)


def is_dropped(sock):
    try:
        while sock.recv(4096, socket.MSG_DONTWAIT):
            pass
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    return True


@on_each_loop
async def test_a_mismatch_says_what_differs(routers):
    member = await routers.start(job_id="red", version=3)
    for difference, explanation in [
        ({"secret": b"other"}, "secret differs"),
        ({"job_id": "blue"}, "job id differs.*'blue'.*'red'"),
        ({"version": 4}, "membership version differs.*4.*3"),
    ]:
        outsider = await routers.start(**{"job_id": "red", "version": 3} | difference)
        for call in (
            outsider.send(member.address, "x", b"outsider"),
            outsider.recv(member.address, "x"),
            outsider.open_lane(member.address, "x"),
        ):
            with pytest.raises(HandshakeError, match=f"{member.address}.*{explanation}"):
                await call
    await member.send(member.address, "x", b"member")
    assert await member.recv_any("x") == (member.address, b"member")


@between_hosts
@on_each_loop
async def test_other_services_and_releases_are_named(routers):
    router = await routers.start()
    newer = struct.pack("!6sHBH", b"KungFu", 999, 1, 0)
    for answer, explanation in [(b"HTTP/1.1 400", "not a KungFu"), (newer, "protocol version")]:
        with socket.create_server(("127.0.0.2", 0)) as server:
            server.setblocking(False)
            ping = asyncio.create_task(router.ping(f"127.0.0.2:{server.getsockname()[1]}"))
            with (await asyncio.get_running_loop().sock_accept(server))[0] as client:
                client.send(answer)
                with pytest.raises(HandshakeError, match=explanation):
                    await ping
    with socket.create_connection(split_address(router.address)) as client:
        client.send(newer)
        client.setblocking(False)
        assert b"protocol version" in await asyncio.get_running_loop().sock_recv(client, 4096)


@on_each_loop
async def test_outsiders_are_dropped_and_delay_no_member(routers):
    a, b = await routers.pair(link_timeout=1000)

    def connect(stack, local):
        family, where = unix_endpoint(b.address) if local else (2, split_address(b.address))
        sock = stack.enter_context(socket.socket(family))
        sock.connect(where)
        return sock

    junk = [
        b"GET / HTTP/1.1\r\n\r\n",
        b"\xff" * 64,
        b"\x16" + b"\xff" * 64,
        b"KungFu\0\3\1\xff\xff",
    ]
    with contextlib.ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        silent = [connect(stack, index % 2) for index in range(300)]
        noisy = [connect(stack, local) for local in (False, True) for _ in junk]
        for sock, data in zip(noisy, junk * 2, strict=True):
            sock.send(data)
        connect(stack, False).close()
        await a.send(b.address, "x", b"member")
        assert await b.recv_any("x") == (a.address, b"member")
        await until(lambda: all(map(is_dropped, noisy)))
        await until(lambda: sum(map(is_dropped, silent)) >= 300 - MOST_AWAITING_HELLO)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
        await b.close()
        assert all(map(is_dropped, silent))


@between_hosts
@on_each_loop
async def test_a_silent_outsider_does_not_stay(routers):
    router = await routers.start(link_timeout=0.05)
    with socket.create_connection(split_address(router.address)) as silent:
        await until(lambda: is_dropped(silent))


@between_hosts
@on_each_loop
async def test_tls_is_verified_in_both_directions(routers, tmp_path):
    ours, theirs = trustme.CA(), trustme.CA()
    good = make_tls(tmp_path, "good", signer=ours)
    forged = make_tls(tmp_path, "forged", signer=theirs, trusted=ours)
    expired = make_tls(tmp_path, "old", signer=ours, not_after=datetime.datetime(2001, 1, 1))
    for dialler, listener, explanation in [
        (good, forged, "does not vouch for its certificate"),
        (good, expired, "expired"),
        (forged, good, "rejected our certificate"),
        (None, good, "requires TLS"),
        (good, None, "does not seem to use TLS"),
    ]:
        a, b = await routers.start(tls=dialler), await routers.start(tls=listener)
        with pytest.raises(HandshakeError, match=explanation):
            await a.send(b.address, "x", b"")


@between_hosts
@pytest.mark.parametrize("encrypted", [False, True])
# The relay's streams would make libuv open a spare descriptor, which it keeps.
@pytest.mark.parametrize("loop_factory", [asyncio.new_event_loop])
@on_each_loop
async def test_tls_hides_names_and_payloads(routers, tls, encrypted):
    seen, relays = bytearray(), []

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, RuntimeError):
            while data := await reader.read(65536):
                seen.extend(data)
                writer.write(data)

    async def relay(reader, writer):
        relays.append(asyncio.current_task())
        far_reader, far_writer = await asyncio.open_connection(sock=connect_to_b())
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    def connect_to_b():
        return socket.create_connection(split_address(b.address))

    a, b = await routers.pair(tls=tls if encrypted else None)
    async with await asyncio.start_server(
        relay, sock=socket.create_server(("127.0.0.3", 0))
    ) as tap:
        await a.send(f"127.0.0.3:{tap.sockets[0].getsockname()[1]}", "the name", b"the payload")
        assert await b.recv(a.address, "the name") == b"the payload"
        await a.close()
        await asyncio.gather(*relays)
    await asyncio.sleep(0.01)
    assert (b"the name" in seen, b"the payload" in seen) == (not encrypted, not encrypted)


def test_bad_tls_files_are_named(tls, tmp_path):
    text = tmp_path / "notes.txt"
    text.write_text("not a certificate")
    for change, explanation in [
        ({"key": tmp_path / "absent.pem"}, "cannot read the TLS key .*absent.pem"),
        ({"authority": text}, "authority .*notes.txt is no PEM"),
        ({"key": make_tls(tmp_path).key}, "not a matching pair"),
    ]:
        with pytest.raises(TransportError, match=explanation):
            Router(tls=dataclasses.replace(tls, **change))
