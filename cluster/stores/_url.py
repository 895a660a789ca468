"""The spelling of rendezvous URLs."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from kungfu.cluster._errors import ConfigurationError

_DEFAULT_PORTS = {
    "tcp": 38080,
    "redis": 6379,
    "rediss": 6379,
    "etcd": 2379,
    "etcds": 2379,
    "torch": 29500,
}
_FORMS = "tcp://HOST:PORT, file:///FOLDER, redis://HOST:PORT, etcd://HOST:PORT or unix://NAME"


@dataclass(frozen=True)
class StoreUrl:
    """A parsed URL, whose `str()` is safe to log. `path` is a folder, or a Unix store's name."""

    text: str = field(repr=False)
    scheme: str
    host: str = ""
    port: int = 0
    path: str = ""

    @property
    def is_shared(self) -> bool:
        """Whether many jobs use it, so that only their ids keep them apart."""
        return self.scheme in ("file", "redis", "rediss", "etcd", "etcds")

    def __str__(self) -> str:
        return hide_password(self.text)


def hide_password(url: str) -> str:
    if url.startswith(("file://", "unix://")):
        return url
    url = re.sub(r"(?s)^(\w+://)?.*@", r"\1***@", url)
    return re.sub(r"(password=)[^&]*", r"\1***", url)


def parse_store_url(text: str) -> StoreUrl:
    def refuse(reason: str) -> ConfigurationError:
        return ConfigurationError(f"The rendezvous URL {hide_password(text)!r} {reason}.")

    scheme, separator, rest = text.partition("://")
    scheme = scheme.lower()
    if not separator or not rest or scheme not in (*_DEFAULT_PORTS, "file", "unix"):
        raise refuse(f"must look like {_FORMS}")
    if scheme == "unix":
        return StoreUrl(text, scheme, path=rest)
    if scheme == "file":
        path = rest.removeprefix("localhost")
        if not path.startswith("/"):
            raise refuse("needs an absolute path, so three slashes: file:///shared/folder")
        return StoreUrl(text, scheme, path=os.path.normpath(unquote(path)))
    try:
        parts = urlsplit(text)
        host, port = parts.hostname, parts.port
    except ValueError:
        host, port = None, None
    if not host or port == 0:
        raise refuse(
            f"needs a host and a port from 1 to 65535, like {scheme}://node1:"
            f"{_DEFAULT_PORTS[scheme]}, with an IPv6 address in brackets"
        )
    if scheme == "etcd" and parts.query:
        raise refuse("takes options only for TLS, as etcds://HOST:PORT?cacert=FILE")
    has_extras = not scheme.startswith("etcd") and (parts.query or "@" in rest)
    if not scheme.startswith("redis") and (parts.path.strip("/") or has_extras):
        raise refuse("takes only a host and a port. To keep jobs apart, set KUNGFU_JOB_ID")
    return StoreUrl(text, scheme, host, port or _DEFAULT_PORTS[scheme])
