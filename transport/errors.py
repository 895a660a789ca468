"""Errors of the transport, and of the settings that it and the layers above it read."""

from kungfu.native import KungFuError

# The others are supported API, exported by `kungfu.transport`.
__all__ = ["ConfigurationError"]


class ConfigurationError(KungFuError, ValueError):
    """A variable, URL or secret file is wrong or missing. The message names it."""


class TransportError(KungFuError):
    """The router could not listen, connect or deliver."""


class PeerGoneError(TransportError):
    """The router at the address `.peer` closed, died or became unreachable."""

    def __init__(self, message: str, peer: str = "") -> None:
        super().__init__(message)
        self.peer = peer


class TransportTimeoutError(TransportError):
    """The call's deadline passed. If dialling failed, `__cause__` is the last reason."""


class RemoteError(TransportError):
    """A call's handler raised. `.type_name` is the class of its exception, and `.text` its text."""

    def __init__(self, message: str, type_name: str = "", text: str = "") -> None:
        super().__init__(message)
        self.type_name, self.text = type_name, text


class NoHandlerError(TransportError):
    """The peer serves no call of that name, so nothing ran."""


class HandshakeError(TransportError):
    """The two ends differ in secret, job id, membership version, protocol version or TLS."""
