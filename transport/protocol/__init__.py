"""What is on a connection, and the state that it implies. Free of I/O."""

from kungfu.transport.protocol._frames import CHUNK, CREDIT_WINDOW, LARGEST_EAGER_MESSAGE
from kungfu.transport.protocol._handshake import ForeignProtocolError, Handshake, refusal
from kungfu.transport.protocol._inbox import Inbox
from kungfu.transport.protocol._mailbox import Mailbox, Message, Receive
from kungfu.transport.protocol._outbox import Outbox, Ping, Send

__all__ = [
    "CHUNK",
    "CREDIT_WINDOW",
    "LARGEST_EAGER_MESSAGE",
    "ForeignProtocolError",
    "Handshake",
    "Inbox",
    "Mailbox",
    "Message",
    "Outbox",
    "Ping",
    "Receive",
    "Send",
    "refusal",
]
