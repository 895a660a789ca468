"""Reads the cluster config at an http://, https:// or file:// URL, and writes it to a server.

Requests go straight to the host that the URL names. Proxy variables and redirects are ignored:
the server is part of the cluster, and a write carries proof of the job's secret.
"""

import contextlib
import hmac
import os
import socket
import ssl
from collections.abc import Callable
from concurrent.futures import Future
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import TypeVar
from urllib.parse import quote, unquote, urlsplit

from kungfu.cluster._errors import ConfigurationError
from kungfu.cluster.config._config import MAX_CONFIG_BYTES, ClusterConfig
from kungfu.cluster.network._sockets import dial
from kungfu.cluster.stores._url import hide_password
from kungfu.native import KungFuError
from kungfu.transport.secret import HOW_TO_SHARE, default_secret
from kungfu.transport.threads import complete_on_thread

T = TypeVar("T")

# Marks our own server, which checks secrets, in its answers to readers too.
CHALLENGE = ("WWW-Authenticate", 'Bearer realm="kungfu"')


class ConfigServerError(KungFuError):
    """The config could not be read or written. Unlike an invalid config, this may pass."""


def write_token(secret: bytes) -> str:
    """The token sent in place of the secret. Whoever overhears it can write, but cannot join."""
    return hmac.new(secret, b"kungfu-config-server", "sha256").hexdigest()


def read_config_file(path: str) -> ClusterConfig:
    with open(path, "rb") as file:
        return _parse(file.read(MAX_CONFIG_BYTES + 1), path)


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
        response, body = self._ask("GET")
        if response.status == 404:
            return None
        if response.status != 200:
            raise self._refusal("read", response.status, body)
        return _parse(body, self.url)

    def write(self, config: ClusterConfig) -> None:
        assert self._path is None, "A config file belongs to the user."
        response, body = self._ask("PUT", config.to_json(), with_secret=True)
        if response.status not in (200, 201, 204):
            raise self._refusal("write", response.status, body)

    def check_secret(self) -> None:
        """Raises `ConfigurationError` if a server is up that would refuse our writes."""
        with contextlib.suppress(ConfigServerError):
            # Only our own server is offered the secret.
            if self._path is None and CHALLENGE in self._ask("GET")[0].getheaders():
                if self._ask("GET", with_secret=True)[0].status == 401:
                    raise ConfigurationError(
                        f"The config server at {self.url} has another secret. {HOW_TO_SHARE}"
                    )

    def _ask(
        self, method: str, data: bytes | None = None, *, with_secret: bool = False
    ) -> tuple[HTTPResponse, bytes]:
        headers = {"Connection": "close"}
        if data is not None:
            headers["Content-Type"] = "application/json"
        if with_secret:
            headers["Authorization"] = f"Bearer {write_token(self._secret or default_secret())}"

        def request(opened: list[socket.socket]) -> tuple[HTTPResponse, bytes]:
            with contextlib.closing(HTTPConnection(self._host, self._port)) as client:
                client.sock = dial(self._host, self._port, socket.AF_UNSPEC, self._timeout)
                if self._tls is not None:
                    client.default_port = 443
                    client.sock = self._tls.wrap_socket(client.sock, server_hostname=self._host)
                opened.append(client.sock)
                client.request(method, self._target, data, headers)
                with client.getresponse() as response:
                    body = response.read(MAX_CONFIG_BYTES + 1)
                    if response.length and len(body) <= MAX_CONFIG_BYTES:
                        raise ConnectionError("the answer was cut short")
                    return response, body

        return self._with_timeout("read" if method == "GET" else "write", request)

    def _with_timeout(self, verb: str, action: Callable[[list[socket.socket]], T]) -> T:
        """Runs `action` on a thread, since no socket timeout bounds DNS, mounts or slow replies."""
        outcome: Future[T] = Future()
        opened: list[socket.socket] = []
        complete_on_thread(outcome, lambda: action(opened), "kungfu-config-source")
        try:
            return outcome.result(self._timeout)
        except (OSError, HTTPException) as error:
            late = isinstance(error, TimeoutError)
            cause = f"no answer within {self._timeout:g} s" if late else _printable(str(error))
            raise ConfigServerError(f"Cannot {verb} the config at {self.url}: {cause}.") from error
        finally:
            for each in opened:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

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
