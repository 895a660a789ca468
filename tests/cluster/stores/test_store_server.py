import asyncio
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
import uvloop

from kungfu.cluster import StoreError
from kungfu.cluster.stores import HANDSHAKE, REFUSED, StoreServer, job_digest, open_store, seal
from kungfu.transport.protocol import Handshake
from support.services import shake_hands_as_store, store_server

OPTIONS = {"job_id": "job", "secret": b"secret", "timeout": 30}


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def url(request):
    with store_server("job", b"secret", new_loop=request.param) as url:
        yield url


def port_of(url):
    return int(url.rpartition(":")[2])


def is_dropped(outsider):
    with suppress(ConnectionResetError):
        return outsider.recv(1) == b""
    return True


def test_another_job_or_secret_is_told_so(url):
    with pytest.raises(StoreError, match="serves another job, not job id 'other'"):
        open_store(url, **OPTIONS | {"job_id": "other"})
    for secret in (b"", b"guess"):
        with pytest.raises(StoreError, match="another job secret"):
            open_store(url, **OPTIONS | {"secret": secret})


def test_only_a_wrong_secret_of_our_own_job_is_reported_to_its_members(url):
    with open_store(url, **OPTIONS) as member:
        with pytest.raises(StoreError, match="serves another job"):
            open_store(url, **OPTIONS | {"job_id": "other", "secret": b"theirs"})
        assert member.get(REFUSED) is None
        with pytest.raises(StoreError, match="another job secret"):
            open_store(url, **OPTIONS | {"secret": b"theirs"})
        assert member.get(REFUSED)


def open_played_store(play, dials=2):
    """`play` is the server. A refusal may be damage, so the client asks twice."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        opening = pool.submit(open_store, f"tcp://127.0.0.1:{listener.getsockname()[1]}", **OPTIONS)
        listener.settimeout(30)
        for _ in range(dials):
            with listener.accept()[0] as connection:
                play(connection, opening)
        return opening.result(10)


def test_the_server_must_prove_itself_too():
    def play(connection, _):
        impostor = Handshake(job_digest("job"), HANDSHAKE)
        heard = b""
        while impostor.feed(data := connection.recv(impostor.missing())) is None:
            heard += data
        connection.sendall(impostor.write(nonce=b"server"))
        assert b"secret" not in heard + data + connection.recv(1000)
        impostor.step += 1
        connection.sendall(impostor.write(id=b"server"))

    with pytest.raises(StoreError, match="another job secret"):
        open_played_store(play)


def test_another_service_is_named():
    def play(connection, _):
        connection.recv(1000)
        connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with pytest.raises(StoreError, match="not a KungFu rendezvous store"):
        open_played_store(play)


def test_the_first_release_is_refused_at_once_as_server_and_as_client(url):
    """Its hello was the magic and 48 bytes, and its refusal the magic, a letter and 16 bytes."""

    def play(connection, _):
        assert connection.recv(56, socket.MSG_WAITALL).startswith(b"KFSTORE1")
        connection.sendall(b"KFSTORE1J" + bytes(16))

    with pytest.raises(StoreError, match="Install the same release"):
        open_played_store(play)
    with socket.create_connection(("127.0.0.1", port_of(url)), 30) as client:
        client.sendall(b"KFSTORE1" + b"r" * 48)
        assert client.recv(9, socket.MSG_WAITALL) == b"KFSTORE1\0"  # It took "A" for a welcome.
    with open_store(url, **OPTIONS) as member:
        assert member.get(REFUSED) is None


def test_outsiders_are_dropped_cheaply_and_delay_no_member(url, caplog):
    with ExitStack() as stack, open_store(url, **OPTIONS) as early:

        def connect():
            address = ("127.0.0.1", port_of(url))
            return stack.enter_context(socket.create_connection(address, timeout=30))

        early.set("key", b"value")
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        connect().close()
        for noise in (b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 64):
            outsider = connect()
            outsider.sendall(noise)
            assert is_dropped(outsider)
        silent = [connect() for _ in range(300)]
        with open_store(url, **OPTIONS) as late:
            assert late.get("key") == early.get("key") == b"value"
        silent[0].settimeout(5)
        assert is_dropped(silent[0])
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    assert not caplog.records


async def test_a_taken_port_is_named_and_a_closed_one_is_free_at_once():
    first = StoreServer("127.0.0.1", 0, job_id="job", secret=b"secret")
    await first.start()
    second = StoreServer("127.0.0.1", port_of(first.url), job_id="job", secret=b"secret")
    with pytest.raises(StoreError, match=f"port {port_of(first.url)} is already in use"):
        await second.start()
    with await asyncio.to_thread(open_store, first.url, **OPTIONS) as store:
        waiting = asyncio.create_task(asyncio.to_thread(store.wait, {"key": None}, 30))
        await asyncio.sleep(0.05)
        await first.close()
        with pytest.raises(StoreError, match="Lost the rendezvous store"):
            await waiting
    await second.start()
    await second.close()
    assert asyncio.all_tasks() == {asyncio.current_task()}


def test_it_listens_only_at_its_own_address():
    with store_server("job", b"secret", host="127.0.0.2") as url:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port_of(url)))
    with store_server("job", b"secret", host="::1") as url, open_store(url, **OPTIONS) as store:
        assert url == f"tcp://[::1]:{port_of(url)}"
        assert store.get("key") is None


def test_each_address_of_a_name_is_tried_and_the_family_can_be_forced(url, monkeypatch):
    real = socket.getaddrinfo

    def ipv6_first(host, port, family=0, *rest):
        if host != "both":
            return real(host, port, family, *rest)
        found = real("::1", port, 0, *rest) + real("127.0.0.1", port, 0, *rest)
        return [entry for entry in found if family in (0, entry[0])]

    monkeypatch.setattr(socket, "getaddrinfo", ipv6_first)
    named = f"tcp://both:{port_of(url)}"
    with open_store(named, **OPTIONS) as store:
        assert store.get("key") is None
    with pytest.raises(StoreError, match=rf"\(\[::1\]:{port_of(url)}: Connection refused\)"):
        open_store(named, **OPTIONS | {"timeout": 0.1}, family=socket.AF_INET6)


def test_a_garbled_reply_is_a_store_error():
    def play(connection, opening):
        shake_hands_as_store(connection, "job", b"secret", is_client=False)
        with opening.result() as store, pytest.raises(StoreError, match="garbled reply"):
            connection.sendall(seal(b"\xc1"))
            store.get("key")

    open_played_store(play, dials=1)
