"""A store in etcd 3.4 or later, through its JSON gateway. Keys and values travel as base64."""

import base64
import hashlib
import json
import os
import ssl
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

from kungfu.cluster._errors import ConfigurationError, StoreError, StoreUnreachableError
from kungfu.cluster.network._sockets import DARK_SECONDS, dial, fail_when_dark, set_probing
from kungfu.cluster.stores._store import LARGEST_VALUE, Store, check_swap, check_value

T = TypeVar("T")
_Json = dict[str, Any]

# The default of etcd's --max-txn-ops.
_MOST_KEYS_PER_REQUEST = 128
_LARGEST_REPLY = 2 * _MOST_KEYS_PER_REQUEST * LARGEST_VALUE
_IS_ABSENT = {"result": "EQUAL", "target": "CREATE", "create_revision": "0"}
_DAY = 86400
_GARBLED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
_STALE_TOKEN = ("invalid auth token", "revision of auth store is old")
_HOW_TO_LOG_IN = "Write it as etcds://USER:PASSWORD@HOST:PORT, for a user who may write kungfu/."
_HOW_TO_TRUST = "Add ?cacert=FILE to the URL, and &cert=FILE&key=FILE if etcd asks for them."
# By a part of etcd's message.
_ADVICE = {
    "authentication": _HOW_TO_LOG_IN,
    "user name is empty": _HOW_TO_LOG_IN,
    "permission denied": _HOW_TO_LOG_IN,
    "space exceeded": "It is at its --quota-backend-bytes: run etcdctl compact, defrag and "
    "alarm disarm.",
    "too large": "Give etcd a --max-request-bytes of at least its default, 1.5 MiB.",
    "larger than max": "Give etcd a --max-request-bytes of at least its default, 1.5 MiB.",
    "too many operations": f"Give etcd a --max-txn-ops of at least {_MOST_KEYS_PER_REQUEST}.",
}


class EtcdStore(Store):
    """Keeps a connection for each thread and process, which leaves nothing for them to share."""

    def connect(self, timeout: float) -> None:
        parts = urlsplit(self.url.text)
        name, password = (unquote(text or "") for text in (parts.username, parts.password))
        self._login, self._token = {"name": name, "password": password} if name else None, ""
        self._tls = self._make_tls(parts.query) if self.url.scheme == "etcds" else None
        self._own = threading.local()
        self._ask("kv/range", {"key": self._key("")}, timeout)

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        values: list[bytes | None] = []
        for start in range(0, len(keys), _MOST_KEYS_PER_REQUEST):
            values += self._get_batch(keys[start : start + _MOST_KEYS_PER_REQUEST])
        return values

    def set(self, key: str, value: bytes) -> None:
        self._post("kv/put", {"key": self._key(key), "value": _encode(check_value(value))}, bool)

    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bool:
        check_swap(expected, value)
        condition = {"key": self._key(key), "result": "EQUAL"}
        if expected is None:
            condition |= _IS_ABSENT
        else:
            condition |= {"target": "VALUE", "value": _encode(expected)}
        # By its receipt, a swap that is sent again knows that it has won.
        name = f"receipt/{os.urandom(8).hex()}"
        receipt = {"key": self._key(name)}
        write = {"key": self._key(key), "value": _encode(value)}
        swap = {
            "compare": [condition, receipt | _IS_ABSENT],
            "success": [{"request_put": write}, {"request_put": receipt}],
            "failure": [{"request_range": receipt}],
        }
        if has_won := self._post("kv/txn", swap, _has_won):
            self.delete(name)
        return has_won

    def delete(self, key: str) -> None:
        self._post("kv/deleterange", {"key": self._key(key)}, bool)

    def send_heartbeat(self, key: str) -> None:
        """Grants an empty lease anew, for a random time. etcd keeps every put, but no old lease.

        Compacting its history is not ours to do.
        """
        lease = self._lease(key)
        self._post("lease/revoke", lease, bool)
        self._post("lease/grant", lease | {"TTL": _DAY + int.from_bytes(os.urandom(2))}, bool)

    def read_heartbeats(self, keys: Sequence[str]) -> list[bytes | None]:
        def read(reply: _Json) -> bytes | None:
            return str(reply.get("grantedTTL", "")).encode() or None

        return [self._post("lease/timetolive", self._lease(key), read) for key in keys]

    def close(self) -> None:
        super().close()
        self._disconnect()

    def _get_batch(self, keys: Sequence[str]) -> list[bytes | None]:
        def read(reply: _Json) -> list[bytes | None]:
            # The gateway leaves out every field that is empty or false.
            pairs = zip(keys, reply["responses"], strict=True)
            found = (response["response_range"].get("kvs") for _, response in pairs)
            return [base64.b64decode(kvs[0].get("value", "")) if kvs else None for kvs in found]

        reads = [{"request_range": {"key": self._key(key)}} for key in keys]
        return self._post("kv/txn", {"success": reads}, read)

    def _key(self, key: str) -> str:
        return _encode(self._scoped(key).encode())

    def _lease(self, key: str) -> _Json:
        digest = hashlib.sha256(self._scoped(key).encode()).digest()
        return {"ID": str(int.from_bytes(digest[:8]) >> 1)}

    def _post(self, operation: str, request: _Json, read: Callable[[_Json], T]) -> T:
        reply = self._retrying(lambda: self._ask(operation, request, self.timeout))
        try:
            return read(reply)
        except _GARBLED as error:
            raise self._garbled() from error

    def _ask(self, operation: str, request: _Json, timeout: float) -> _Json:
        """One attempt, after logging in if that is due."""
        if self._login and not self._token and request is not self._login:
            token = self._ask("auth/authenticate", self._login, timeout).get("token")
            if not (isinstance(token, str) and token.isascii() and token.isprintable()):
                raise self._garbled()
            self._token = token
        status, reply = self._exchange(operation, request, timeout)
        message = str(reply.get("message") or reply.get("error"))[:300]
        # A lease that is already gone, or already there, is what its request asked for.
        if status == 200 or "lease not found" in message or "lease already exists" in message:
            return reply
        is_stale = bool(self._token) and any(text in message for text in _STALE_TOKEN)
        if is_stale:
            self._token = ""
        advice = next((f" {text}" for part, text in _ADVICE.items() if part in message), "")
        # A cluster that is electing its leader is "unavailable", and one that lags asks for less.
        passes = is_stale or status == 503 or "too many requests" in message
        kind = StoreUnreachableError if passes else StoreError
        raise self._error(f"failed ({message}).{advice}", kind)

    def _exchange(self, operation: str, request: _Json, timeout: float) -> tuple[int, _Json]:
        import http.client  # Slow to import, and few jobs need it.

        if getattr(self._own, "process", None) != os.getpid():
            self._disconnect()
            self._own.connection = http.client.HTTPConnection(self.url.host, self.url.port)
            self._own.process = os.getpid()
        connection, reply = self._own.connection, None
        try:
            if connection.sock is None:
                self._dial(connection, timeout)
            connection.sock.settimeout(timeout)
            set_probing(connection.sock, True)
            headers = {"Authorization": self._token} if self._token else {}
            connection.request("POST", f"/v3/{operation}", json.dumps(request).encode(), headers)
            response = connection.getresponse()
            body = response.read(_LARGEST_REPLY)
            if response.length:
                raise ConnectionError("its reply broke off")
            if connection.sock is not None:  # Most ranks now keep it idle for the whole job.
                set_probing(connection.sock, False)
            reply = json.loads(body)
        except ssl.SSLError as error:
            if isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError):
                raise self._unreachable(error) from error
            raise self._error(f"failed at TLS ({error}). {_HOW_TO_TRUST}") from error
        except (OSError, http.client.IncompleteRead) as error:
            raise self._unreachable(error) from error
        except (http.client.HTTPException, *_GARBLED):
            pass
        finally:
            if reply is None:  # After Ctrl-C too: the unread reply would be taken for the next one.
                connection.close()
        if not isinstance(reply, dict) or not reply.keys() & {"header", "message", "error"}:
            raise StoreError(
                f"What listens at {self.url} is not the gateway of etcd 3.4 or later. "
                "Write etcds:// if it has TLS, and etcd:// if not."
            )
        return response.status, reply

    def _dial(self, connection: Any, timeout: float) -> None:
        url = self.url
        connection.sock = dial(url.host, url.port, self.family, min(timeout, DARK_SECONDS))
        connection.sock.settimeout(timeout)
        fail_when_dark(connection.sock)
        if self._tls is not None:
            connection.sock = self._tls.wrap_socket(connection.sock, server_hostname=url.host)

    def _disconnect(self) -> None:
        with suppress(AttributeError):
            self._own.connection.close()

    def _make_tls(self, query: str) -> ssl.SSLContext:
        files = dict(parse_qsl(query))
        try:
            if files.keys() - {"cacert", "cert", "key"}:
                raise ValueError("it takes only cacert, cert and key")
            context = ssl.create_default_context(cafile=files.get("cacert"))
            if files.keys() & {"cert", "key"}:
                context.load_cert_chain(files.get("cert", ""), files.get("key"), password="")
        except (OSError, ValueError) as error:
            raise ConfigurationError(
                f"Cannot use the options of {self.url} ({error}). "
                "They name PEM files that every host has, and the key has no passphrase."
            ) from error
        return context


def _has_won(reply: _Json) -> bool:
    return bool(reply.get("succeeded") or "kvs" in reply["responses"][0]["response_range"])


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()
