"""Dials with a blocking socket, and finds out who is at the other end of a Unix one."""

import os
import socket
import struct

from kungfu.transport import join_address
from kungfu.transport.addresses import resolve
from kungfu.transport.connections import LinkTimes, set_keepalive

# A connection or a dial that gets no packet back for this long is replaced. A dial's first two
# packets are a second apart, so the end of an outage is found within about a second.
DARK_SECONDS = 2
_TIMES = LinkTimes(timeout=DARK_SECONDS, interval=1, dark=DARK_SECONDS)


def dial(host: str, port: int, family: int, timeout: float) -> socket.socket:
    """Connects to each address of `host` in turn. The error lists what each one said."""
    failures, was_refused = [], False
    for address in resolve(host, family):
        try:
            connection = socket.create_connection((address, port), timeout)
        except OSError as error:
            failures.append(f"{join_address(address, port)}: {error.strerror or error}")
            was_refused |= isinstance(error, ConnectionRefusedError)
            continue
        # Dialling a free local port in a loop ends up connecting a socket to itself.
        if connection.getsockname() == connection.getpeername():
            connection.close()
            failures.append(f"{join_address(address, port)}: Connection refused")
            continue
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection
    raise (ConnectionRefusedError if was_refused else ConnectionError)("; ".join(failures))


def fail_when_dark(connection: socket.socket) -> None:
    """Has the kernel probe the other host, whose own kernel answers for a slow or frozen server.

    Dialling again at a late reply would swamp a server that is only busy.
    """
    set_keepalive(connection, _TIMES, while_sending=DARK_SECONDS)


def set_probing(connection: socket.socket, is_on: bool) -> None:
    """Pauses those probes while no reply is due, or resumes them. A Unix socket ignores it."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, is_on)


def peer_credentials(connection: socket.socket) -> tuple[int, int]:
    """The process and user at the other end of a Unix socket."""
    layout = struct.Struct("iII")
    process, user, _ = layout.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    )
    return process, user


def is_other_user(connection: socket.socket) -> bool:
    """Whether a Unix socket's peer is another user. An abstract one has no permissions."""
    return connection.family == socket.AF_UNIX and peer_credentials(connection)[1] != os.geteuid()
