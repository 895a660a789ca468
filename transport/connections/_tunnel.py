"""Gives the user of an encrypted lane a plain socket.

user's socket <-> inner socket <-> TlsTunnel <-> outer socket <-> network
"""

import contextlib
import socket
from select import POLLIN, POLLOUT
from typing import Any

from kungfu.native import ffi, lib
from kungfu.transport.connections._resources import OwnedSocket

_BLOCK = 128 << 10
_ROUNDS_PER_TURN = 16


class TlsTunnel:
    """Encrypts between two sockets. It holds about one block each way, so back-pressure passes."""

    def __init__(self, outer: OwnedSocket, session: Any) -> None:
        self._outer, self._session = outer, session
        self._inner, self.plain = (OwnedSocket(outer.resources, s) for s in socket.socketpair())
        self._block = memoryview(bytearray(_BLOCK))
        self._decrypted = self._block[:0]
        self._delivered_all = False
        self._inner_events = self._outer_events = 0
        # Everything written to `plain` before it was shut down has left, or never will.
        self.flushed = False
        self._pump()

    def close(self) -> None:
        # Like a plain socket, pass on what was written if that takes no waiting.
        if not self._outer.closed and not self._outer.resources.abandoned:
            for _ in range(_ROUNDS_PER_TURN):
                if not self._move_outward():
                    break
        for owned in (self.plain, self._inner, self._outer):
            owned.close()

    def _pump(self) -> None:
        if self._outer.closed:
            return
        for _ in range(_ROUNDS_PER_TURN):
            self._inner_events = self._outer_events = 0
            if not self._move_inward() | self._move_outward():
                self._inner.watch(self._inner_events, self._pump)
                self._outer.watch(self._outer_events, self._pump)
                return
        self._inner.watch(0)
        self._outer.watch(0)
        self._outer.resources.loop.call_soon(self._pump)

    def _move_inward(self) -> bool:
        if self._delivered_all:
            return False
        if self._decrypted:
            try:
                sent = self._inner.socket.send(self._decrypted, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                self._inner_events |= POLLOUT
                return False
            except OSError:
                sent = len(self._decrypted)
            self._decrypted = self._decrypted[sent:]
            return True
        count = lib.kf_tls_receive(self._session, ffi.from_buffer(self._block), _BLOCK)
        if count > 0:
            self._decrypted = self._block[:count]
        elif count < 0:
            self._delivered_all = True
            _shut_down(self._inner, socket.SHUT_WR)
        else:
            self._outer_events |= POLLIN
        return bool(count)

    def _move_outward(self) -> bool:
        if self.flushed:
            return False
        if not (result := lib.kf_tls_flush(self._session)):
            self._outer_events |= POLLOUT
            return False
        try:
            data = self._inner.socket.recv(_BLOCK) if result > 0 else b""
        except BlockingIOError:
            self._inner_events |= POLLIN
            return False
        except OSError:
            data = b""
        if not data or lib.kf_tls_encrypt(self._session, data, len(data)) != len(data):
            self.flushed = True
            _shut_down(self._outer, socket.SHUT_WR)
            _shut_down(self._inner, socket.SHUT_RD)
        return True


def _shut_down(owned: OwnedSocket, how: int) -> None:
    with contextlib.suppress(OSError):
        owned.socket.shutdown(how)
