"""The key-value stores in which ranks meet, and the server of our own."""

from kungfu.cluster.stores._open import open_store as open_store
from kungfu.cluster.stores._refusals import REFUSAL as REFUSAL
from kungfu.cluster.stores._refusals import REFUSED as REFUSED
from kungfu.cluster.stores._refusals import RefusalMonitor as RefusalMonitor
from kungfu.cluster.stores._refusals import fingerprint as fingerprint
from kungfu.cluster.stores._refusals import report_refusal as report_refusal
from kungfu.cluster.stores._socket_client import SocketStore as SocketStore
from kungfu.cluster.stores._socket_protocol import HANDSHAKE as HANDSHAKE
from kungfu.cluster.stores._socket_protocol import job_digest as job_digest
from kungfu.cluster.stores._socket_protocol import seal as seal
from kungfu.cluster.stores._socket_server import PortTakenError as PortTakenError
from kungfu.cluster.stores._socket_server import StoreServer as StoreServer
from kungfu.cluster.stores._socket_server import StoreServerThread as StoreServerThread
from kungfu.cluster.stores._store import BEST_EFFORT_TIMEOUT as BEST_EFFORT_TIMEOUT
from kungfu.cluster.stores._store import RECONNECT_SECONDS as RECONNECT_SECONDS
from kungfu.cluster.stores._store import Store as Store
from kungfu.cluster.stores._store import best_effort as best_effort
from kungfu.cluster.stores._url import parse_store_url as parse_store_url
