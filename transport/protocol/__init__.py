"""What is on a connection, and the state that it implies. Free of I/O."""

from kungfu.transport.protocol._handshake import ForeignProtocolError as ForeignProtocolError
from kungfu.transport.protocol._handshake import Handshake as Handshake
from kungfu.transport.protocol._handshake import HandshakeFormat as HandshakeFormat
from kungfu.transport.protocol._handshake import ProtocolVersionError as ProtocolVersionError
from kungfu.transport.protocol._handshake import check_membership as check_membership
from kungfu.transport.protocol._inbox import Inbox as Inbox
from kungfu.transport.protocol._mailbox import Mailbox as Mailbox
from kungfu.transport.protocol._mailbox import Message as Message
from kungfu.transport.protocol._mailbox import Receive as Receive
from kungfu.transport.protocol._outbox import Outbox as Outbox
from kungfu.transport.protocol._outbox import Ping as Ping
from kungfu.transport.protocol._outbox import Send as Send
