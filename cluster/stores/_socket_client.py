"""The client of our own store, over TCP or an abstract Unix socket."""

import hmac
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from kungfu.cluster._errors import StoreError, StoreUnreachableError
from kungfu.cluster.network._sockets import dial, is_other_user
from kungfu.cluster.stores import _socket_protocol as protocol
from kungfu.cluster.stores._store import Store, check_value
from kungfu.cluster.stores._url import StoreUrl
from kungfu.transport.connections import replace_with_null
from kungfu.transport.secret import HOW_TO_SHARE, default_secret

# A long wait is cut into turns, between which other threads get the connection.
_LONGEST_TURN = 0.25
_OVERDUE_MILLISECONDS = 1000


class SocketStore(Store):
    persistent = False

    def __init__(
        self, url: StoreUrl, job_id: str, secret: bytes, family: int, timeout: float
    ) -> None:
        self._url = url
        self._job_id = job_id
        self._secret = secret or default_secret()
        self._family = family
        self._timeout = timeout
        self._turnstile = threading.Lock()
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._closed = False
        # Called each second that a reply is overdue. It may raise, which ends the request.
        self.on_silence: Callable[[], None] | None = None

    def connect(self, timeout: float) -> None:
        try:
            if self._url.scheme == "unix":
                self._socket = socket.socket(socket.AF_UNIX)
                self._socket.settimeout(timeout)
                self._socket.connect(protocol.abstract_address(self._url.path))
            else:
                self._socket = dial(self._url.host, self._url.port, self._family, timeout)
            self._shake_hands(self._socket)
        except BaseException as error:
            self._disconnect()
            if isinstance(error, OSError):
                raise StoreUnreachableError(
                    f"Cannot reach the rendezvous store at {self._url} ({error})."
                ) from error
            raise

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(self._ask(["get", list(keys)]))

    def set(self, key: str, value: bytes) -> None:
        self._ask(["set", key, check_value(value)])

    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bool:
        return bool(self._ask(["swap", key, expected, check_value(value)]))

    def delete(self, key: str) -> None:
        self._ask(["set", key, None])

    def wait(self, known: Mapping[str, bytes | None], timeout: float) -> dict[str, bytes | None]:
        deadline = time.monotonic() + timeout
        while True:
            turn = min(max(deadline - time.monotonic(), 0.0), _LONGEST_TURN)
            changed = self._ask(["wait", dict(known), turn], turn)
            if changed or time.monotonic() >= deadline:
                return dict(changed)

    def close(self) -> None:
        self._closed = True
        if (connection := self._socket) is not None:
            try:
                # Frees a thread that is stuck in a request, and with it the lock.
                connection.shutdown(socket.SHUT_RDWR)
            except OSError:
                pass
        if self._lock.acquire(timeout=_LONGEST_TURN):
            self._disconnect()
            self._lock.release()

    def abandon_after_fork(self) -> None:
        self._closed = True
        self._turnstile, self._lock = threading.Lock(), threading.Lock()
        if self._socket is not None:
            replace_with_null([self._socket.fileno()])

    def _ask(self, request: list[Any], extra_time: float = 0.0) -> Any:
        message = protocol.pack(request)
        with self._turn():
            if self._closed:
                raise StoreError(f"The rendezvous store at {self._url} was closed.")
            if self._socket is None:
                self.connect(self._timeout)
            assert self._socket is not None
            try:
                self._socket.settimeout(self._timeout + extra_time)
                self._socket.sendall(message, socket.MSG_NOSIGNAL)
                self._report_silence(self._socket)
                (length,) = protocol.LENGTH.unpack(_read(self._socket, protocol.LENGTH.size))
                return protocol.unpack(_read(self._socket, length))
            except BaseException as error:
                # After Ctrl-C too: the unread reply would be taken for the next one.
                self._disconnect()
                if isinstance(error, OSError):
                    raise StoreUnreachableError(
                        f"Lost the rendezvous store at {self._url} ({error})."
                    ) from error
                if isinstance(error, ValueError):
                    raise StoreError(
                        f"The rendezvous store at {self._url} sent a garbled reply."
                    ) from error
                raise

    def _report_silence(self, connection: socket.socket) -> None:
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        while (on_silence := self.on_silence) and not poller.poll(_OVERDUE_MILLISECONDS):
            on_silence()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        # Locks are not fair. The turnstile keeps a thread in `wait` from taking every turn.
        with ExitStack() as held:
            with self._turnstile:
                held.enter_context(self._lock)
            yield

    def _disconnect(self) -> None:
        connection, self._socket = self._socket, None
        if connection is not None:
            connection.close()

    def _shake_hands(self, connection: socket.socket) -> None:
        subject = f"The rendezvous store at {self._url}"
        if is_other_user(connection):
            raise StoreError(f"{subject} belongs to another user. Set another KUNGFU_RENDEZVOUS.")
        hello = os.urandom(protocol.CHALLENGE_SIZE) + protocol.job_digest(self._job_id)
        connection.sendall(protocol.MAGIC + hello, socket.MSG_NOSIGNAL)
        if _read(connection, len(protocol.MAGIC)) != protocol.MAGIC:
            raise StoreError(
                f"What listens at {self._url} is not a KungFu rendezvous store. Use another port."
            )
        if _read(connection, 1) != protocol.ACCEPTED:
            raise StoreError(
                f"{subject} serves another job, not job id {self._job_id!r}. "
                "Give each job its own port, and all ranks of a job the same KUNGFU_JOB_ID."
            )
        transcript = hello + _read(connection, protocol.CHALLENGE_SIZE)
        connection.sendall(protocol.prove(self._secret, b"client", transcript), socket.MSG_NOSIGNAL)
        expected = protocol.ACCEPTED + protocol.prove(self._secret, b"server", transcript)
        if not hmac.compare_digest(_read(connection, len(expected)), expected):
            raise StoreError(
                f"{subject} has another job secret. {HOW_TO_SHARE} Each job needs its own port."
            )


def _read(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        piece = connection.recv(min(size - len(data), 1 << 18))
        if not piece:
            raise ConnectionError("it closed the connection")
        data += piece
    return bytes(data)
