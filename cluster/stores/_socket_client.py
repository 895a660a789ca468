"""The client of our own store, over TCP or an abstract Unix socket."""

import itertools
import os
import select
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from kungfu.cluster._errors import StoreError, StoreUnreachableError
from kungfu.cluster.network._sockets import (
    DARK_SECONDS,
    dial,
    fail_when_dark,
    is_other_user,
    set_probing,
)
from kungfu.cluster.stores import _socket_protocol as protocol
from kungfu.cluster.stores._store import (
    LONGEST_ATTEMPT,
    OVERDUE_SECONDS,
    Store,
    check_key,
    check_swap,
    check_value,
)
from kungfu.transport import HandshakeError
from kungfu.transport.connections import replace_with_null
from kungfu.transport.protocol import ForeignProtocolError, Handshake, ProtocolVersionError
from kungfu.transport.secret import HOW_TO_SHARE, default_secret
from kungfu.transport.timers import Deadline

# A long wait is cut into turns, between which other threads get the connection.
_LONGEST_TURN = 0.25


class SocketStore(Store):
    """Keeps one connection, which threads use in turns. A broken one is dialled again."""

    persistent = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.secret = self.secret or default_secret()
        self._turnstile = threading.Lock()
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._id, self._server_id = os.urandom(16), b""
        self._numbers = itertools.count()

    def connect(self, timeout: float) -> None:
        try:
            return self._dial(timeout)
        except StoreUnreachableError:
            raise
        except StoreError:
            pass  # A damaged handshake looks like a refusal, so only a second one is believed.
        self._dial(timeout)

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._check_values(self.request(["get", list(map(check_key, keys))]), len(keys))

    def set(self, key: str, value: bytes) -> None:
        self.request(["set", check_key(key), check_value(value)])

    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bool:
        check_swap(expected, value)
        if not isinstance(has_won := self.request(["swap", check_key(key), expected, value]), bool):
            raise self._garbled()
        return has_won

    def delete(self, key: str) -> None:
        self.request(["set", check_key(key), None])

    def wait(self, known: Mapping[str, bytes | None], timeout: float) -> dict[str, bytes | None]:
        deadline = time.monotonic() + timeout
        known = {check_key(key): value for key, value in known.items()}
        while True:
            turn = min(max(deadline - time.monotonic(), 0.0), _LONGEST_TURN)
            changed = self.request(["wait", known, turn], turn)
            if not isinstance(changed, dict) or changed.keys() - known.keys():
                raise self._garbled()
            self._check_values(list(changed.values()), len(changed))
            if changed or time.monotonic() >= deadline:
                return changed

    def close(self) -> None:
        super().close()
        if (connection := self._socket) is not None:
            # Frees a thread that is stuck in a request, and with it the lock.
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        if self._lock.acquire(timeout=_LONGEST_TURN):
            self._disconnect()
            self._lock.release()

    def abandon_after_fork(self) -> None:
        self._closed = threading.Event()
        self._closed.set()
        self._turnstile, self._lock = threading.Lock(), threading.Lock()
        if self._socket is not None:
            replace_with_null([self._socket.fileno()])

    def request(self, words: list[Any], extra_time: float = 0.0) -> Any:
        """One round trip. The server may take `extra_time` seconds more than usual."""
        with ExitStack() as turn:
            # Locks are not fair. The turnstile keeps a thread in `wait` from taking every turn.
            with self._turnstile:
                turn.enter_context(self._lock)
            message = protocol.pack([next(self._numbers), *words])
            if len(message) > protocol.LARGEST_MESSAGE:
                raise ValueError(
                    f"A request of {len(message)} bytes is over the store's limit of "
                    f"{protocol.LARGEST_MESSAGE}. Ask about fewer keys at a time."
                )
            server = self._server_id if self._socket else None
            return self._retrying(lambda: self._ask(server, message, self.timeout + extra_time))

    def _ask(self, server: bytes | None, message: bytes, timeout: float) -> Any:
        """One attempt. `server` is the one that we were connected to when the request began."""
        if self._socket is None:
            self.connect(min(self.timeout, LONGEST_ATTEMPT))
        connection = self._socket
        assert connection is not None
        if server not in (None, self._server_id):
            replaced = ConnectionRefusedError("another has taken its address")
            raise self._lost(replaced) from replaced
        with self._disconnecting_on_error():
            set_probing(connection, True)
            connection.settimeout(timeout)
            connection.sendall(message, socket.MSG_NOSIGNAL)
            self._await_reply(connection, Deadline(timeout))
            header = _read(connection, protocol.HEADER.size)
            body = _read(connection, protocol.body_length(header))
            set_probing(connection, False)  # Most ranks now keep it idle for the whole job.
            try:
                return protocol.unpack(header, body)
            except (ValueError, TypeError) as error:
                raise self._garbled() from error

    def _await_reply(self, connection: socket.socket, deadline: Deadline) -> None:
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        while not poller.poll(1000 * min(OVERDUE_SECONDS, deadline.time_left)):
            if on_silence := self.on_silence:
                on_silence(self._error("does not answer."))
            if not deadline.time_left:
                raise TimeoutError("timed out")

    def _dial(self, timeout: float) -> None:
        with self._disconnecting_on_error():
            if self.url.scheme == "unix":
                self._socket = socket.socket(socket.AF_UNIX)
                self._socket.settimeout(timeout)
                self._socket.connect(protocol.abstract_address(self.url.path))
            else:
                url = self.url
                self._socket = dial(url.host, url.port, self.family, min(timeout, DARK_SECONDS))
                self._socket.settimeout(timeout)
                fail_when_dark(self._socket)
            self._shake_hands(self._socket)

    @contextmanager
    def _disconnecting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # After Ctrl-C too: the unread reply would be taken for the next one.
            self._disconnect()
            if isinstance(error, OSError):
                raise (self._lost if self._server_id else self._unreachable)(error) from error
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
            self._server_id = _swap_records(connection, handshake, id=self._id)["id"]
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


def _swap_records(connection: socket.socket, handshake: Handshake, **fields: bytes) -> Any:
    """Sends the handshake's next record, and returns the fields of the server's answer."""
    connection.sendall(handshake.write(**fields), socket.MSG_NOSIGNAL)
    while (answer := handshake.feed(_read(connection, handshake.missing()))) is None:
        pass
    return answer


def _read(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        piece = connection.recv(min(size - len(data), 1 << 18))
        if not piece:
            raise ConnectionError("it closed the connection")
        data += piece
    return bytes(data)
