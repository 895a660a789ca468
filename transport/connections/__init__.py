"""Sockets: listening, dialling, the handshake, TLS, and moving bytes."""

from kungfu.transport.connections._listener import MOST_ANONYMOUS_CONNECTIONS, Listener
from kungfu.transport.connections._resources import replace_with_null

__all__ = ["MOST_ANONYMOUS_CONNECTIONS", "Listener", "replace_with_null"]
