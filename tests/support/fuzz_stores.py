"""Fuzz targets for the replies that the stores' clients read, from a server on loopback."""

import json
import socket
import threading
from contextlib import suppress
from functools import cache, partial

import msgpack

from kungfu.cluster import StoreError
from kungfu.cluster.stores import open_store, seal
from support.services import shake_hands_as_store

_KEYS = ["a", "b"]


def _http(body):
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


def _usual_reply(scheme, request):
    """What lets a client connect, and ends a call that it has sent again."""
    if scheme == "tcp":
        return seal(msgpack.packb(None))
    if scheme == "etcd":
        return _http(b'{"header": {}, "token": "t"}') if request.endswith(b"}") else b""
    if b"HELLO" in request:
        return b"%1\r\n$5\r\nproto\r\n:3\r\n"
    return b"+OK\r\n" * (b"\r\n" + request).count(b"\r\n*")


class _Server:
    """Answers the next request with `reply`, if there is one, and then hangs up."""

    def __init__(self, scheme):
        self.scheme, self.reply = scheme, None
        self._listener = socket.create_server(("127.0.0.1", 0))
        login = "user:password@" * (scheme == "etcd")
        self.url = f"{scheme}://{login}127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            threading.Thread(
                None, self._serve, args=self._listener.accept()[:1], daemon=True
            ).start()

    def _serve(self, connection):
        with connection, suppress(OSError, AssertionError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self.scheme == "tcp":
                shake_hands_as_store(connection, "job", b"secret", is_client=False)
            while request := connection.recv(1 << 16):
                if (usual := _usual_reply(self.scheme, request)) and self.reply is not None:
                    reply, self.reply = self.reply, None
                    return connection.sendall(reply)
                connection.sendall(usual)


_server = cache(_Server)


def _are_values(values, count):
    return len(values) == count and all(isinstance(value, bytes | None) for value in values)


def _is_change(changed):
    return changed.keys() <= {*_KEYS} and _are_values([*changed.values()], len(changed))


_CALLS = [
    lambda store: _are_values(store.get_many(_KEYS), 2),
    lambda store: _are_values(store.read_heartbeats(_KEYS), 2),
    lambda store: isinstance(store.compare_and_set("a", None, b"1"), bool),
    lambda store: _is_change(store.wait(dict.fromkeys(_KEYS), 0)),
]


def feed_reply(scheme, frame, data):
    """As the answer to each call, and to the first request. Errors must be short."""
    if b"MOVING" in data.upper():  # Redis's client would dial whatever address follows.
        return
    server = _server(scheme)
    connect = partial(open_store, server.url, job_id="job", secret=b"secret", timeout=30)
    for call in (*_CALLS, None):
        server.reply = None if call else frame(data)
        try:
            with connect() as store:
                server.reply = frame(data)
                assert call is None or call(store)
        except StoreError as error:
            assert len(str(error)) < 1000, error


_RANGES = [{"response_range": {"kvs": [{"value": "MQ=="}]}}, {"response_range": {}}]
_ETCD = [
    json.dumps({"header": {}, "responses": _RANGES, "succeeded": True}).encode(),
    json.dumps({"header": {}, "grantedTTL": "9", "token": "t", "message": "m"}).encode(),
]
_CHUNKED = b'HTTP/1.1 503 No\r\nTransfer-Encoding: chunked\r\n\r\nd\r\n{"error":"e"}\r\n0\r\n\r\n'
TARGETS = {
    "store_reply": (
        partial(feed_reply, "tcp", seal),
        [msgpack.packb(reply) for reply in ([b"1", None], True, {"a": b"1", "b": None})],
    ),
    "etcd_reply": (partial(feed_reply, "etcd", _http), _ETCD),
    "etcd_http": (partial(feed_reply, "etcd", bytes), [_http(_ETCD[0]), _CHUNKED]),
    "redis_reply": (
        partial(feed_reply, "redis", bytes),
        [b"*2\r\n$1\r\n1\r\n$-1\r\n", b":1\r\n", b"-CROSSSLOT no\r\n", b"%1\r\n+a\r\n_\r\n"],
    ),
}
