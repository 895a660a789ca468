"""Stores behind a proxy that resets connections and damages bytes."""

import selectors
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import pytest

from kungfu.cluster import StoreError
from kungfu.cluster.environment import Settings
from kungfu.cluster.rendezvous import Rendezvous
from kungfu.cluster.stores import REFUSED
from support.services import store_server, wait_until

ours = pytest.mark.parametrize("place", ["tcp"], indirect=True)


class Proxy:
    """Passes each piece through `fault(data, is_reply)`, which may raise to reset both sides."""

    def __init__(self, place):
        self.fault = lambda data, is_reply: data
        self._listener = socket.create_server(("127.0.0.1", 0))
        scheme, _, port = place.url.split(":")
        self._port, self._is_open = int(port), True
        self.place = replace(place, url=f"{scheme}://127.0.0.1:{self._listener.getsockname()[1]}")
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def close(self):
        self._is_open = False
        self._thread.join(30)

    def _run(self):
        with self._listener, selectors.DefaultSelector() as selector, ExitStack() as stack:
            selector.register(self._listener, selectors.EVENT_READ)
            while self._is_open:
                for key, _ in selector.select(0.02)[:1]:
                    if key.fileobj is self._listener:
                        client = stack.enter_context(self._listener.accept()[0])
                        server = socket.create_connection(("127.0.0.1", self._port), 30)
                        stack.enter_context(server)
                        selector.register(client, selectors.EVENT_READ, (server, False))
                        selector.register(server, selectors.EVENT_READ, (client, True))
                        continue
                    other, is_reply = key.data
                    with suppress(ConnectionError):
                        if data := key.fileobj.recv(1 << 16):
                            other.sendall(self.fault(data, is_reply))
                            continue
                    for end in (key.fileobj, other):
                        selector.unregister(end)
                        end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                        end.close()


@pytest.fixture
def proxy(place):
    with closing(Proxy(place)) as proxy:
        yield proxy


@pytest.mark.parametrize("place", ["tcp", "redis", "etcd", "torch"], indirect=True)
def test_a_swap_whose_reply_is_lost_wins_once_and_a_wait_goes_on(place, proxy):
    is_torch, resets = place.url.startswith("torch"), []

    def lose_the_winning_reply(data, is_reply):
        if is_reply and not resets and other.get("key") == b"new":
            # Sent again blindly, it would now be applied twice. Torch's store keeps no receipt.
            if not is_torch:
                other.set("key", b"old")
            resets.append(data)
            raise ConnectionError
        return data

    def reset_then_write(data, is_reply):
        if not is_reply and len(resets) < 2:
            resets.append(data)
            other.set("late", b"1")
            raise ConnectionError
        return data

    with place.open() as other, proxy.place.open() as store:
        store.set("key", b"old")
        proxy.fault = lose_the_winning_reply
        assert store.compare_and_set("key", b"old", b"new")
        assert store.get("key") == (b"new" if is_torch else b"old") and len(resets) == 1
        proxy.fault = reset_then_write
        assert store.wait({"late": None}, 30) == {"late": b"1"} and len(resets) == 2


@ours
@pytest.mark.parametrize("in_reply", [False, True])
def test_no_damaged_byte_is_acted_on(place, proxy, in_reply):
    offsets, hits = [], []

    def damage(data, is_reply):
        if is_reply == in_reply and offsets:
            data = bytearray(data)
            data[offsets.pop() % len(data)] ^= 1
            hits.append(data)
        return data

    proxy.fault = damage
    offsets.append(20)  # In the handshake's signature, as if another job had the port.
    with proxy.place.open() as store, place.open() as other:
        for offset in range(40):
            value = b"%8d" % offset
            offsets.append(offset)
            store.set("key", value)
            offsets.append(offset)
            assert store.get("key") == other.get("key") == value
    assert len(hits) == 81


@ours
def test_a_damaged_proof_is_not_taken_for_another_secret(place, proxy):
    requests = []

    def damage_the_proof(data, is_reply):
        requests.extend([] if is_reply else [data])
        return data[:-1] + bytes([data[-1] ^ 1]) if not is_reply and len(requests) == 2 else data

    proxy.fault = damage_the_proof
    with proxy.place.open() as store:
        assert store.get(REFUSED) is None and len(requests) == 5


@ours
def test_ranks_meet_though_most_of_their_connections_are_reset(proxy):
    pieces = []

    def reset_often(data, is_reply):
        pieces.append(data)
        if len(pieces) % 13 == 0:
            raise ConnectionError
        return data

    def join(rank):
        with closing(Rendezvous(proxy.place.job(rank, 2), Settings(join_timeout=60))) as ranks:
            found[rank] = ranks.exchange(f"127.0.0.1:{rank}")
            wait_until(lambda: len(found) == 2, "the other rank")

    proxy.fault, found = reset_often, {}
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(join, range(2)))
    assert found[0] == found[1] == ["127.0.0.1:0", "127.0.0.1:1"] and len(pieces) > 3 * 13


@pytest.mark.parametrize("unserved", ["tcp"], indirect=True)
def test_a_request_is_not_sent_again_to_another_server(unserved):
    identity = unserved.job_id, unserved.secret, "127.0.0.1", int(unserved.url.split(":")[2])
    with store_server(*identity):
        store = unserved.open()
    with store, store_server(*identity):
        with pytest.raises(StoreError, match="another has taken its address"):
            store.set("key", b"for the first")
        assert store.get("key") is None
