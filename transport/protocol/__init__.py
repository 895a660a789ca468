"""What is on a connection, and the state that it implies. Free of I/O."""

from kungfu.transport.protocol._handshake import (
    ForeignProtocolError,
    Handshake,
    HandshakeFormat,
    ProtocolVersionError,
    check_membership,
)
from kungfu.transport.protocol._inbox import Inbox
from kungfu.transport.protocol._mailbox import Mailbox, Message, Receive
from kungfu.transport.protocol._outbox import Outbox, Ping, Send

__all__ = [
    "ForeignProtocolError",
    "Handshake",
    "HandshakeFormat",
    "Inbox",
    "Mailbox",
    "Message",
    "Outbox",
    "Ping",
    "ProtocolVersionError",
    "Receive",
    "Send",
    "check_membership",
]
