"""The key-value stores in which ranks meet, and the server of our own."""

from kungfu.cluster.stores._open import open_store
from kungfu.cluster.stores._refusals import REFUSAL, REFUSED, Refusals, fingerprint, report_refusal
from kungfu.cluster.stores._socket_client import SocketStore
from kungfu.cluster.stores._socket_protocol import LENGTH, MAGIC, is_other_user
from kungfu.cluster.stores._socket_server import PortTakenError, StoreServer
from kungfu.cluster.stores._store import Store, replace_with_null
from kungfu.cluster.stores._url import parse_store_url

__all__ = [
    "LENGTH",
    "MAGIC",
    "REFUSAL",
    "REFUSED",
    "PortTakenError",
    "Refusals",
    "SocketStore",
    "Store",
    "StoreServer",
    "fingerprint",
    "is_other_user",
    "open_store",
    "parse_store_url",
    "replace_with_null",
    "report_refusal",
]
