"""Sockets: listening, dialling, the handshake, TLS, and moving bytes."""

from kungfu.transport.connections._listener import MOST_STRANGERS, Listener

__all__ = ["MOST_STRANGERS", "Listener"]
