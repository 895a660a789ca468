"""Sockets: listening, dialling, the handshake, TLS, and moving bytes."""

from kungfu.transport.connections._lanes import LaneAcceptor as LaneAcceptor
from kungfu.transport.connections._listener import MOST_AWAITING_HELLO as MOST_AWAITING_HELLO
from kungfu.transport.connections._resources import replace_with_null as replace_with_null
from kungfu.transport.connections._stream import ByteStream as ByteStream
from kungfu.transport.connections._tcp import LinkTimes as LinkTimes
from kungfu.transport.connections._tcp import set_keepalive as set_keepalive
from kungfu.transport.connections._tcp import window_for as window_for
