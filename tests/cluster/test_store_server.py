import asyncio
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
import uvloop

from kungfu.cluster import StoreError
from kungfu.cluster.stores import MAGIC, StoreServer, open_store
from kungfu.cluster.stores import _socket_protocol as protocol
from support.services import store_server

OPTIONS = {"job_id": "job", "secret": b"secret", "timeout": 30}


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def url(request):
    with store_server("job", b"secret", new_loop=request.param) as url:
        yield url


def port_of(url):
    return int(url.rpartition(":")[2])


def is_dropped(stranger):
    with suppress(ConnectionResetError):
        return stranger.recv(1) == b""
    return True


def test_another_job_or_secret_is_told_so(url):
    with pytest.raises(StoreError, match="serves another job, not job id 'other'"):
        open_store(url, **OPTIONS | {"job_id": "other"})
    for secret in (b"", b"guess"):
        with pytest.raises(StoreError, match="another job secret"):
            open_store(url, **OPTIONS | {"secret": secret})


@pytest.mark.parametrize(
    ("replies", "complaint"),
    [
        ([MAGIC + b"A" + bytes(16), b"A" + bytes(32)], "another job secret"),
        ([b"HTTP/1.1 400 Bad Request\r\n\r\n"], "not a KungFu rendezvous store"),
    ],
)
def test_the_server_must_prove_itself_too(replies, complaint):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        opening = pool.submit(open_store, f"tcp://127.0.0.1:{listener.getsockname()[1]}", **OPTIONS)
        with listener.accept()[0] as connection:
            for reply in replies:
                assert b"secret" not in connection.recv(1000)
                connection.sendall(reply)
            with pytest.raises(StoreError, match=complaint):
                opening.result()


def test_strangers_are_dropped_cheaply_and_delay_no_member(url, caplog):
    with ExitStack() as stack, open_store(url, **OPTIONS) as early:

        def connect():
            address = ("127.0.0.1", port_of(url))
            return stack.enter_context(socket.create_connection(address, timeout=30))

        early.set("key", b"value")
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        connect().close()
        for noise in (b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 64):
            stranger = connect()
            stranger.sendall(noise)
            assert is_dropped(stranger)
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


def test_a_garbled_reply_is_a_store_error(monkeypatch):
    with store_server("job", b"") as url, open_store(url, job_id="job", timeout=30) as store:
        store.set("key", b"value")
        pack = protocol.pack
        garbled = protocol.LENGTH.pack(1) + b"\xc1"
        monkeypatch.setattr(protocol, "pack", lambda m: garbled if m == [b"value"] else pack(m))
        with pytest.raises(StoreError, match="garbled reply"):
            store.get("key")
