"""TLS as a tunnel, so that handshakes, messages and the C engine all see a plain socket.

user's socket <-> inner socket <-> TlsTunnel <-> outer socket <-> network
"""

import contextlib
import os
import socket
import ssl
from dataclasses import dataclass
from select import POLLIN, POLLOUT

from kungfu.transport.connections._resources import OwnedSocket
from kungfu.transport.errors import TransportError

_BLOCK = 256 << 10
_ROUNDS_PER_TURN = 16


@dataclass(frozen=True)
class TLS:
    """Paths of PEM files. Each end accepts any certificate that `authority` has signed."""

    certificate: str | os.PathLike[str]
    key: str | os.PathLike[str]
    authority: str | os.PathLike[str]


def make_context(tls: TLS, *, server: bool) -> ssl.SSLContext:
    def refuse_to_prompt() -> str:
        raise TransportError(f"the TLS key {tls.key} has a passphrase. Give one without.")

    for role, path in vars(tls).items():
        try:
            open(path, "rb").close()
        except OSError as error:
            raise TransportError(f"cannot read the TLS {role} {path}: {error.strerror}") from error
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # One certificate usually serves a whole job, whose hosts are not known when it is signed.
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    if server:
        context.num_tickets = 0
    try:
        context.load_verify_locations(tls.authority)
    except ssl.SSLError as error:
        raise TransportError(f"the TLS authority {tls.authority} is no PEM certificate") from error
    try:
        context.load_cert_chain(tls.certificate, tls.key, refuse_to_prompt)
    except ssl.SSLError as error:
        raise TransportError(
            f"the TLS certificate {tls.certificate} and key {tls.key} are not a matching pair of "
            f"PEM files: {error}"
        ) from error
    return context


class TlsTunnel:
    """Encrypts between two sockets. It holds about one block each way, so back-pressure passes."""

    def __init__(self, outer: OwnedSocket, context: ssl.SSLContext, *, server: bool) -> None:
        self._outer = outer
        self._inner, self.plain = (OwnedSocket(outer.resources, s) for s in socket.socketpair())
        self._from_network, self._to_network = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._from_network, self._to_network, server_side=server)
        self._encrypted = self._decrypted = memoryview(b"")
        self._established = self._network_ended = self._delivered_all = False
        self._inner_events = self._outer_events = 0
        # Everything written to `plain` before it was shut down has left, or never will.
        self.flushed = False
        self.failure: OSError | None = None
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
        elif decrypted := self._decrypt():
            self._decrypted = memoryview(decrypted)
        elif self._network_ended:
            # The alert that explains a failure must leave before our user closes the tunnel.
            self._move_outward()
            self._delivered_all = True
            _shut_down(self._inner, socket.SHUT_WR)
        else:
            try:
                data = self._outer.socket.recv(_BLOCK)
            except BlockingIOError:
                self._outer_events |= POLLIN
                return False
            except OSError as error:
                self.failure, data = self.failure or error, b""
            self._from_network.write(data)
            self._network_ended = not data
        return True

    def _decrypt(self) -> bytes:
        records = []
        try:
            if not self._established:
                self._session.do_handshake()
                self._established = True
            while record := self._session.read(16 << 10):
                records.append(record)
            self._network_ended = True
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            if not isinstance(self.failure, ssl.SSLError):
                self.failure = error
            self._network_ended = True
        return b"".join(records)

    def _move_outward(self) -> bool:
        if self.flushed:
            return False
        self._encrypted = self._encrypted or memoryview(self._to_network.read())
        sending = bool(self._encrypted)
        try:
            if sending:
                sent = self._outer.socket.send(self._encrypted, socket.MSG_NOSIGNAL)
                self._encrypted = self._encrypted[sent:]
            elif not self._established:
                return False
            elif data := self._inner.socket.recv(_BLOCK):
                self._session.write(data)
            else:
                self.flushed = True
                _shut_down(self._outer, socket.SHUT_WR)
        except BlockingIOError:
            if sending:
                self._outer_events |= POLLOUT
            else:
                self._inner_events |= POLLIN
            return False
        except OSError as error:
            self.failure, self.flushed = self.failure or error, True
            _shut_down(self._inner, socket.SHUT_RD)
        return True


def _shut_down(owned: OwnedSocket, how: int) -> None:
    with contextlib.suppress(OSError):
        owned.socket.shutdown(how)
