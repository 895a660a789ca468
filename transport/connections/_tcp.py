"""Asks the kernel whether a TCP connection is alive. It answers for a busy or frozen process.

There are no heartbeats, since they would stop whenever user code holds the GIL. Keepalive covers an
idle connection, and the router reads the TCP_INFO of one that is in use.
"""

import array
import contextlib
import fcntl
import socket
import struct
import termios
from typing import NamedTuple

from kungfu.native import lib

# Linux's struct tcp_info: probes, unacked, last_data_recv and last_ack_recv.
_TCP_INFO = struct.Struct("3xB20xI24xII")
_MIN_RTT = struct.Struct("148xI")  # in microseconds, or all ones before the first sample
# Windows are sized for 20 Gbit/s. A slower link never fills them, and so takes less memory.
_BYTES_PER_SECOND = 2.5e9


class LinkTimes(NamedTuple):
    """The seconds that follow from a router's `link_timeout`."""

    timeout: float
    # Between keepalive probes, and between looks at links that are in use.
    interval: int
    # Silence after which a connection counts as dark, and is dialled again.
    dark: int

    @classmethod
    def for_timeout(cls, timeout: float) -> "LinkTimes":
        within = min(timeout, 86400)
        return cls(timeout, max(1, int(within / 30)), max(2, round(within / 6)))


class Health(NamedTuple):
    is_unanswered: bool  # Something that we sent has not been acknowledged.
    since_data: float
    since_answer: float


def health_of(sock: socket.socket) -> Health:
    """It can be asked of a connection that has failed, too."""
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    probes, segments, data, answer = _TCP_INFO.unpack(info)
    # A peer that is not reading answers every probe, but one may be on its way.
    return Health(segments > 0 or probes > 1, data / 1000, min(data, answer) / 1000)


def round_trip_of(sock: socket.socket) -> float:
    """The least that the kernel has seen of late, so queues and busy processors add nothing."""
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT.size)
    microseconds: int = _MIN_RTT.unpack(info.ljust(_MIN_RTT.size, b"\0"))[0]
    return 0 if microseconds == 2**32 - 1 else microseconds / 1e6


def window_for(round_trip: float) -> int:
    """How many bytes may be on their way over a link, a power of two."""
    window: int = lib.KF_LINK_WINDOW
    while 2 * window <= round_trip * _BYTES_PER_SECOND:
        window *= 2
    return min(window, int(lib.KF_MOST_WIDENING * lib.KF_LINK_WINDOW))


def has_unacknowledged(sock: socket.socket) -> bool:
    count = array.array("i", [0])
    fcntl.ioctl(sock, termios.TIOCOUTQ, count)
    # A FIN counts as one byte, and its acknowledgement is often delayed.
    return count[0] > 1


def set_keepalive(sock: socket.socket, times: LinkTimes | None, while_sending: float = 0) -> None:
    """Has the kernel end a connection that is dark, or with no `times`, leave it be.

    Keepalive works only while nothing waits to be acknowledged. TCP_USER_TIMEOUT, which is set to
    `while_sending`, covers that case. But it also ends a healthy peer that is not reading.
    """
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, times is not None)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * while_sending))
    if times is not None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, times.interval)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, times.interval)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, times.dark // times.interval - 1)


def reset_on_close(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
