"""A store in torchrun's own `TCPStore`, through PyTorch's client.

Its `get` waits for an absent key, and its `compare_set` returns a value in place of a verdict.
So every value starts with a random stamp, and only the writer that finds its own stamp has won.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

from kungfu.cluster._errors import ConfigurationError, StoreError
from kungfu.cluster.network._sockets import DARK_SECONDS, dial
from kungfu.cluster.stores._store import Store, check_swap, check_value
from kungfu.cluster.stores._url import StoreUrl

_STAMP_SIZE = 16
# Shorter than a stamp, so no key holds it.
_ABSENT = b"?"
# Kept until the process ends: a client that loses its server prints a stack trace, and one that
# finds it gone between two sessions backs off for many seconds.
_servers: list[object] = []


def _import_tcp_store(url: StoreUrl) -> Any:
    try:
        from torch.distributed import TCPStore
    except ImportError as error:
        raise ConfigurationError(
            f"torchrun's store at {url} needs PyTorch in this interpreter. "
            "Install it, or name another store in KUNGFU_RENDEZVOUS."
        ) from error
    return TCPStore


def serve_torch_store_if_absent(url: StoreUrl, family: int) -> None:
    """Starts a `TCPStore` unless one is up, since some of torchrun's modes leave that to rank 0."""
    tcp_store = _import_tcp_store(url)
    with suppress(OSError):
        dial(url.host, url.port, family, 5).close()
        return
    try:
        # As a tenant, so that `init_process_group` can share the server.
        server = tcp_store(
            url.host, url.port, is_master=True, wait_for_workers=False, multi_tenant=True
        )
    except RuntimeError as error:
        raise StoreError(f"Cannot serve the rendezvous store at {url} ({error}).") from error
    _servers.append(server)


class TorchStore(Store):
    """Wraps a `TCPStore`. Nothing watches its hidden socket, so a fork's copy does no harm."""

    def connect(self, timeout: float) -> None:
        url = self.url
        tcp_store = _import_tcp_store(url)
        try:
            # PyTorch's own retrying is deaf to Ctrl-C and prints stack traces, so look first.
            with dial(url.host, url.port, self.family, timeout) as probe:
                address = probe.getpeername()[0]
            self._client = tcp_store(address, url.port, timeout=timedelta(seconds=self.timeout))
        except (OSError, RuntimeError) as error:
            raise self._unreachable(error) from error

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        return [_unstamp(self._get_stamped(key)) for key in keys]

    def set(self, key: str, value: bytes) -> None:
        stamped = _stamp(value)

        def write() -> None:
            self._ask("set", key, stamped)
            # `set` has no reply. This one has, so that others see the value once we return.
            self._ask("compare_set", key, _ABSENT, _ABSENT)

        self._retrying(write)

    def compare_and_set(self, key: str, expected: bytes | None, value: bytes) -> bool:
        check_swap(expected, value)
        stamped = _stamp(value)
        while _unstamp(current := self._get_stamped(key)) == expected:
            before = b"" if current == _ABSENT else current
            if self._call("compare_set", key, before, stamped) == stamped:
                return True
        return False

    def delete(self, key: str) -> None:
        self._call("delete_key", key)

    def close(self) -> None:
        super().close()
        self._client = None

    def _get_stamped(self, key: str) -> bytes:
        # This swap never matches. It returns the value, or for an absent key what we expected.
        return bytes(self._call("compare_set", key, _ABSENT, _ABSENT))

    def _call(self, method: str, key: str, *values: bytes) -> Any:
        return self._retrying(lambda: self._ask(method, key, *values))

    def _ask(self, method: str, key: str, *values: bytes) -> Any:
        while (client := self._client) is None:
            self.connect(DARK_SECONDS)
        try:
            return getattr(client, method)(self._scoped(key), *values)
        except RuntimeError as error:
            self._client = None  # It never dials again.
            raise self._lost(error) from error


def _stamp(value: bytes) -> bytes:
    return os.urandom(_STAMP_SIZE) + check_value(value)


def _unstamp(stamped: bytes) -> bytes | None:
    return None if stamped == _ABSENT else stamped[_STAMP_SIZE:]
