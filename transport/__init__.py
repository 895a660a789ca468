"""Named messages and calls between addresses, on the caller's event loop."""

from kungfu.transport.addresses import host_of, join_address, split_address
from kungfu.transport.connections._lanes import Lane
from kungfu.transport.connections._tls import TLS
from kungfu.transport.errors import (
    HandshakeError,
    NoHandlerError,
    PeerGoneError,
    RemoteError,
    TransportError,
    TransportTimeoutError,
)
from kungfu.transport.kinds import Kind
from kungfu.transport.routing._callee import time_left
from kungfu.transport.routing._router import Router

__all__ = [
    "TLS",
    "HandshakeError",
    "Kind",
    "Lane",
    "NoHandlerError",
    "PeerGoneError",
    "RemoteError",
    "Router",
    "TransportError",
    "TransportTimeoutError",
    "host_of",
    "join_address",
    "split_address",
    "time_left",
]
