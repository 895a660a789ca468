"""The client of our own store, over TCP or an abstract Unix socket."""

import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import msgpack

from kungfu.cluster._errors import StoreError
from kungfu.cluster.network._sockets import dial, is_other_user
from kungfu.cluster.stores import _socket_protocol as protocol
from kungfu.cluster.stores._store import Store, check_value
from kungfu.transport import HandshakeError
from kungfu.transport.connections import replace_with_null
from kungfu.transport.protocol import ForeignProtocolError, Handshake, ProtocolVersionError
from kungfu.transport.secret import HOW_TO_SHARE, default_secret

# A long wait is cut into turns, between which other threads get the connection.
_LONGEST_TURN = 0.25
_OVERDUE_MILLISECONDS = 1000


class SocketStore(Store):
    """Keeps one connection, which threads use in turns. A broken one is dialled again."""

    persistent = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.secret = self.secret or default_secret()
        self._turnstile = threading.Lock()
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._closed = False

    def connect(self, timeout: float) -> None:
        with self._disconnecting_on_error(self._unreachable):
            if self.url.scheme == "unix":
                self._socket = socket.socket(socket.AF_UNIX)
                self._socket.settimeout(timeout)
                self._socket.connect(protocol.abstract_address(self.url.path))
            else:
                self._socket = dial(self.url.host, self.url.port, self.family, timeout)
            self._shake_hands(self._socket)

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(self.request(["get", list(keys)]))

    def set(self, key: str, value: bytes) -> None:
        self.request(["set", key, check_value(value)])

    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bool:
        return bool(self.request(["swap", key, expected, check_value(value)]))

    def delete(self, key: str) -> None:
        self.request(["set", key, None])

    def wait(self, known: Mapping[str, bytes | None], timeout: float) -> dict[str, bytes | None]:
        deadline = time.monotonic() + timeout
        while True:
            turn = min(max(deadline - time.monotonic(), 0.0), _LONGEST_TURN)
            changed = self.request(["wait", dict(known), turn], turn)
            if changed or time.monotonic() >= deadline:
                return dict(changed)

    def close(self) -> None:
        self._closed = True
        if (connection := self._socket) is not None:
            # Frees a thread that is stuck in a request, and with it the lock.
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        if self._lock.acquire(timeout=_LONGEST_TURN):
            self._disconnect()
            self._lock.release()

    def abandon_after_fork(self) -> None:
        self._closed = True
        self._turnstile, self._lock = threading.Lock(), threading.Lock()
        if self._socket is not None:
            replace_with_null([self._socket.fileno()])

    def request(self, words: list[Any], extra_time: float = 0.0) -> Any:
        """One round trip. The server may take `extra_time` seconds more than usual."""
        message = protocol.pack(words)
        with ExitStack() as turn:
            # Locks are not fair. The turnstile keeps a thread in `wait` from taking every turn.
            with self._turnstile:
                turn.enter_context(self._lock)
            if self._closed:
                raise self._error("was closed.")
            if self._socket is None:
                self.connect(self.timeout)
            assert self._socket is not None
            with self._disconnecting_on_error(self._lost):
                self._socket.settimeout(self.timeout + extra_time)
                self._socket.sendall(message, socket.MSG_NOSIGNAL)
                self._report_silence(self._socket)
                (length,) = protocol.LENGTH.unpack(_read(self._socket, protocol.LENGTH.size))
                try:
                    return msgpack.unpackb(_read(self._socket, length))
                except ValueError as error:
                    raise self._error("sent a garbled reply.") from error

    def _report_silence(self, connection: socket.socket) -> None:
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        while (on_silence := self.on_silence) and not poller.poll(_OVERDUE_MILLISECONDS):
            on_silence()

    @contextmanager
    def _disconnecting_on_error(self, explain: Callable[[OSError], StoreError]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # After Ctrl-C too: the unread reply would be taken for the next one.
            self._disconnect()
            if isinstance(error, OSError):
                raise explain(error) from error
            raise

    def _disconnect(self) -> None:
        connection, self._socket = self._socket, None
        if connection is not None:
            connection.close()

    def _shake_hands(self, connection: socket.socket) -> None:
        if is_other_user(connection):
            raise self._error("belongs to another user. Set another KUNGFU_RENDEZVOUS.")
        handshake = Handshake(protocol.job_digest(self.job_id), protocol.HANDSHAKE)
        why_refused = (
            f"serves another job, not job id {self.job_id!r}. "
            "Give each job its own port, and all ranks of a job the same KUNGFU_JOB_ID."
        )
        try:
            _swap_records(connection, handshake, nonce=os.urandom(16))
            handshake.secret = self.secret
            why_refused = f"has another job secret. {HOW_TO_SHARE} Each job needs its own port."
            _swap_records(connection, handshake)
        except ForeignProtocolError:
            raise StoreError(
                f"What listens at {self.url} is not a KungFu rendezvous store. Use another port."
            ) from None
        except ProtocolVersionError:
            raise self._error(
                "cannot be used: the protocol version differs. "
                "Install the same release of KungFu everywhere."
            ) from None
        except HandshakeError:
            raise self._error(why_refused) from None


def _swap_records(connection: socket.socket, handshake: Handshake, **fields: bytes) -> None:
    """Sends the handshake's next record, and checks the server's answer."""
    connection.sendall(handshake.write(**fields), socket.MSG_NOSIGNAL)
    while handshake.feed(_read(connection, handshake.missing())) is None:
        pass


def _read(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        piece = connection.recv(min(size - len(data), 1 << 18))
        if not piece:
            raise ConnectionError("it closed the connection")
        data += piece
    return bytes(data)
