"""The key-value stores in which ranks meet, and the server of our own."""

from kungfu.cluster.stores._open import open_store
from kungfu.cluster.stores._refusals import (
    REFUSAL,
    REFUSED,
    RefusalMonitor,
    fingerprint,
    report_refusal,
)
from kungfu.cluster.stores._socket_client import SocketStore
from kungfu.cluster.stores._socket_protocol import HANDSHAKE, LENGTH, job_digest
from kungfu.cluster.stores._socket_server import PortTakenError, StoreServer, StoreServerThread
from kungfu.cluster.stores._store import BEST_EFFORT_TIMEOUT, Store, best_effort
from kungfu.cluster.stores._url import parse_store_url

__all__ = [
    "BEST_EFFORT_TIMEOUT",
    "HANDSHAKE",
    "LENGTH",
    "REFUSAL",
    "REFUSED",
    "PortTakenError",
    "RefusalMonitor",
    "SocketStore",
    "Store",
    "StoreServer",
    "StoreServerThread",
    "best_effort",
    "fingerprint",
    "job_digest",
    "open_store",
    "parse_store_url",
    "report_refusal",
]
