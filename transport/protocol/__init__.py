"""The handshake, free of I/O."""

from kungfu.transport.protocol._handshake import ForeignProtocolError as ForeignProtocolError
from kungfu.transport.protocol._handshake import Handshake as Handshake
from kungfu.transport.protocol._handshake import HandshakeFormat as HandshakeFormat
from kungfu.transport.protocol._handshake import ProtocolVersionError as ProtocolVersionError
from kungfu.transport.protocol._handshake import check_membership as check_membership
