"""Sockets: listening, dialling, the handshake, TLS, and moving bytes."""

from kungfu.transport.connections._channel import MessageChannel
from kungfu.transport.connections._lanes import LaneAcceptor
from kungfu.transport.connections._listener import MOST_AWAITING_HELLO
from kungfu.transport.connections._resources import replace_with_null
from kungfu.transport.connections._stream import ByteStream

__all__ = [
    "MOST_AWAITING_HELLO",
    "ByteStream",
    "LaneAcceptor",
    "MessageChannel",
    "replace_with_null",
]
