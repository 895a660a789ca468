"""Turns a URL into a connected store. A kind imports its client library only when it is used."""

import socket

from kungfu.cluster._errors import StoreUnreachableError
from kungfu.cluster.stores._etcd import EtcdStore
from kungfu.cluster.stores._file import FileStore
from kungfu.cluster.stores._redis import RedisStore
from kungfu.cluster.stores._socket_client import SocketStore
from kungfu.cluster.stores._store import LONGEST_ATTEMPT, Store, pause_before_retry
from kungfu.cluster.stores._torch import TorchStore
from kungfu.cluster.stores._url import StoreUrl, parse_store_url
from kungfu.transport.timers import Deadline

_KINDS: dict[str, type[Store]] = {
    "tcp": SocketStore,
    "unix": SocketStore,
    "file": FileStore,
    "redis": RedisStore,
    "rediss": RedisStore,
    "etcd": EtcdStore,
    "etcds": EtcdStore,
    "torch": TorchStore,
}
_SHORTEST_ATTEMPT = 0.5


def open_store(
    url: str, *, job_id: str, secret: bytes = b"", timeout: float, family: int = socket.AF_UNSPEC
) -> Store:
    """Connects, retrying for `timeout` seconds until the server is up.

    `timeout` is also how long each later request rides out resets and outages. Only `tcp://` and
    `unix://` servers check `secret`, which if empty stands for the default one.
    """
    parsed = parse_store_url(url)
    deadline = Deadline(timeout)
    while True:
        try:
            return connect_once(parsed, job_id, secret, family, timeout, deadline.time_left)
        except StoreUnreachableError as error:
            if not deadline.time_left:
                raise StoreUnreachableError(f"{error} Gave up after {timeout:g} s.") from error
            pause_before_retry(deadline.waited)


def connect_once(
    url: StoreUrl, job_id: str, secret: bytes, family: int, timeout: float, time_left: float
) -> Store:
    """Makes one attempt, of about `time_left` seconds at most. `timeout` is for later requests."""
    store = _KINDS[url.scheme](url, job_id, secret, family, max(timeout, _SHORTEST_ATTEMPT))
    store.connect(min(max(time_left, _SHORTEST_ATTEMPT), LONGEST_ATTEMPT))
    return store
