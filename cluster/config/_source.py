"""Reads and writes the cluster config at an http://, https:// or file:// URL.

Requests go straight to the host that the URL names. Proxy variables and redirects are ignored:
the server is part of the cluster, and a write carries proof of the job's secret.
"""

import contextlib
import hmac
import http.client
import os
import secrets
import shutil
import socket
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar
from urllib.parse import quote, unquote, urlsplit

from kungfu.cluster._errors import ConfigurationError
from kungfu.cluster.config._config import MAX_CONFIG_BYTES, ClusterConfig
from kungfu.cluster.network._sockets import dial
from kungfu.cluster.stores._url import hide_password
from kungfu.native import KungFuError
from kungfu.transport.secret import HOW_TO_SHARE, default_secret

T = TypeVar("T")

# Marks our own server, which checks secrets, in its answers to readers too.
CHALLENGE = ("WWW-Authenticate", 'Bearer realm="kungfu"')


class ConfigServerError(KungFuError):
    """The config could not be read or written. Unlike an invalid config, this may pass."""


class _Answer(NamedTuple):
    status: int
    body: bytes
    checks_secrets: bool


def write_token(secret: bytes) -> str:
    """The token sent in place of the secret. Whoever overhears it can write, but cannot join."""
    return hmac.new(secret, b"kungfu-config-server", "sha256").hexdigest()


def read_config_file(path: str) -> ClusterConfig:
    with open(path, "rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    return _parse(data, path)


class ConfigSource:
    """The client of one URL. Calls block, for `timeout` seconds at most. Threads may share it."""

    def __init__(self, url: str, *, secret: bytes = b"", timeout: float = 5.0) -> None:
        self.url = url
        self._secret = secret
        self._timeout = timeout
        self._path: str | None = None
        scheme, _, rest = url.partition("://")
        if scheme.lower() == "file":
            self._path = unquote(rest.removeprefix("localhost"))
            if not self._path.startswith("/") or "\0" in self._path:
                raise self._bad_url("needs an absolute path, so three slashes: file:///a/b.json")
            return
        try:
            parts = urlsplit(url)
            host, port = parts.hostname, parts.port
        except ValueError:
            host = None
        if not host or port == 0 or parts.scheme not in ("http", "https"):
            raise self._bad_url("must look like http://HOST:9100/config, https://… or file:///PATH")
        if "@" in parts.netloc:
            raise self._bad_url("holds a password. Set KUNGFU_JOB_SECRET instead")
        self._host, self._port = host, port or (443 if parts.scheme == "https" else 80)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        self._target = quote(target, safe="%/:?=&+,;@")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None

    def read(self) -> ClusterConfig | None:
        """The config, or None if it is unset. Raises `ConfigurationError` if it is not valid."""
        if (path := self._path) is not None:
            return self._with_timeout("read", lambda _: _read_file(path))
        status, body, _ = self._ask("read", "GET")
        if status == 404:
            return None
        if status != 200:
            raise self._refusal("read", status, body)
        return _parse(body, self.url)

    def write(self, config: ClusterConfig) -> None:
        data = config.to_json()
        if (path := self._path) is not None:
            return self._with_timeout("write", lambda _: _replace_file(path, data))
        status, body, _ = self._ask("write", "PUT", data, with_secret=True)
        if status not in (200, 201, 204):
            raise self._refusal("write", status, body)

    def check_secret(self) -> None:
        """Raises `ConfigurationError` if a server is up that would refuse our writes."""
        with contextlib.suppress(ConfigServerError):
            # Only our own server is offered the secret.
            if self._path is None and self._ask("read", "GET").checks_secrets:
                if self._ask("read", "GET", with_secret=True).status == 401:
                    raise ConfigurationError(
                        f"The config server at {self.url} has another secret. {HOW_TO_SHARE}"
                    )

    def _ask(
        self, verb: str, method: str, data: bytes | None = None, *, with_secret: bool = False
    ) -> _Answer:
        headers = {"Connection": "close"}
        if data is not None:
            headers["Content-Type"] = "application/json"
        if with_secret:
            headers["Authorization"] = f"Bearer {write_token(self._secret or default_secret())}"
        return self._with_timeout(verb, lambda opened: self._request(method, data, headers, opened))

    def _with_timeout(self, verb: str, action: Callable[[list[socket.socket]], T]) -> T:
        """Runs `action` on a thread, since no socket timeout bounds DNS, mounts or slow replies."""
        outcome: Future[T] = Future()
        opened: list[socket.socket] = []

        def run() -> None:
            try:
                outcome.set_result(action(opened))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="kungfu-config-source", daemon=True).start()
        try:
            return outcome.result(self._timeout)
        except (OSError, http.client.HTTPException) as error:
            late = isinstance(error, TimeoutError)
            cause = f"no answer within {self._timeout:g} s" if late else _printable(str(error))
            raise ConfigServerError(f"Cannot {verb} the config at {self.url}: {cause}.") from error
        finally:
            for each in opened:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def _request(
        self, method: str, data: bytes | None, headers: dict[str, str], opened: list[socket.socket]
    ) -> _Answer:
        with contextlib.closing(http.client.HTTPConnection(self._host, self._port)) as connection:
            connection.sock = dial(self._host, self._port, socket.AF_UNSPEC, self._timeout)
            if self._tls is not None:
                connection.default_port = 443
                connection.sock = self._tls.wrap_socket(connection.sock, server_hostname=self._host)
            opened.append(connection.sock)
            connection.request(method, self._target, data, headers)
            with connection.getresponse() as response:
                body = response.read(MAX_CONFIG_BYTES + 1)
                if response.length and len(body) <= MAX_CONFIG_BYTES:
                    raise ConnectionError("the answer was cut short")
                return _Answer(response.status, body, CHALLENGE in response.getheaders())

    def _refusal(self, verb: str, status: int, body: bytes) -> ConfigServerError:
        reason = _printable(body.decode(errors="replace"))
        if 300 <= status < 400:
            reason = "Redirects are not followed. Give the final URL."
        return ConfigServerError(f"Cannot {verb} the config at {self.url}: HTTP {status}. {reason}")

    def _bad_url(self, reason: str) -> ConfigurationError:
        return ConfigurationError(f"The config URL {hide_password(self.url)!r} {reason}.")


def _printable(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text[:400]).split())


def _parse(data: bytes, origin: str) -> ClusterConfig:
    try:
        return ClusterConfig.parse(data)
    except ConfigurationError as error:
        raise ConfigurationError(f"{origin}: {error}") from None


def _read_file(path: str) -> ClusterConfig | None:
    if os.path.exists(path) and not os.path.isfile(path):  # Opening a pipe would wait for ever.
        raise OSError("it is not a regular file")
    try:
        return read_config_file(path)
    except FileNotFoundError:
        return None


def _replace_file(path: str, data: bytes) -> None:
    """Writes a new file and renames it, so that a reader sees the old config or the new one."""
    path = os.path.realpath(path)
    exists = os.path.exists(path)
    if exists and not (os.path.isfile(path) and os.access(path, os.W_OK)):
        raise OSError("it is not a writable file")
    temporary = f"{path}.{secrets.token_hex(4)}.tmp"
    try:
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if exists:
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
