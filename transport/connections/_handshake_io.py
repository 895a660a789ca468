"""Reads and writes a handshake's records, in the clear or through TLS."""

import array
import errno
import socket
from collections.abc import Sequence
from select import POLLIN, POLLOUT
from typing import Any

from kungfu.native import ffi, lib
from kungfu.transport.connections._stream import ByteStream
from kungfu.transport.connections._tls import TlsContext
from kungfu.transport.protocol import Handshake
from kungfu.transport.timers import Deadline

_TLS_FIRST_BYTE = b"\x16"


class HandshakeIO:
    """The peer may take any time to begin a record, but only `patience` seconds to end it.

    A record that stops halfway has had its length damaged.
    """

    _tls: TlsContext

    def __init__(self, stream: ByteStream, handshake: Handshake, patience: float) -> None:
        self._stream, self._wire = stream, stream.wire
        self._handshake, self._patience = handshake, patience
        self._for_the_rest: Deadline | None = None

    async def begins_with_tls(self) -> bool:
        while True:
            try:
                return self._wire.socket.recv(1, socket.MSG_PEEK) == _TLS_FIRST_BYTE
            except BlockingIOError:
                await self._wire.wait(POLLIN)

    async def start_tls(self, context: TlsContext, *, server: bool) -> None:
        self._tls = context
        self._stream.encrypt(context, server=server)
        while True:
            is_done = self._check(lib.kf_tls_handshake(self._stream.tls))
            # Input that draws no answer is only a part of what the peer has to say.
            is_mid_record = not lib.kf_tls_has_output(self._stream.tls)
            await self._flush()
            if is_done:
                return
            await self._await_input(is_mid_record=is_mid_record)

    async def write(self, record: bytes, fds: Sequence[int] = ()) -> None:
        if self._stream.tls:
            self._check(lib.kf_tls_encrypt(self._stream.tls, record, len(record)))
            return await self._flush()
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        while record:
            try:
                record = record[self._wire.socket.sendmsg([record], rights, socket.MSG_NOSIGNAL) :]
                rights = []
            except BlockingIOError:
                await self._wire.wait(POLLOUT)

    async def read(self, fds: list[int] | None = None) -> dict[str, Any]:
        """Reads a record, and into `fds` one passed descriptor. The kernel discards any other."""
        self._for_the_rest, has_begun = None, False
        while True:
            size = self._handshake.missing()
            data = self._decrypt(size) if self._stream.tls else self._receive(size, fds)
            if data is None:
                await self._await_input(is_mid_record=has_begun)
            elif (fields := self._handshake.feed(data)) is not None:
                return fields
            else:
                has_begun = True

    def _decrypt(self, size: int) -> bytes | None:
        block = bytearray(size)
        count = self._check(lib.kf_tls_receive(self._stream.tls, ffi.from_buffer(block), size))
        return bytes(block[:count]) or None

    def _receive(self, size: int, fds: list[int] | None) -> bytes | None:
        room = socket.CMSG_LEN(4) if fds == [] else 0
        try:
            data, extras, _, _ = self._wire.socket.recvmsg(size, room, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return None
        for level, what, numbers in extras:
            if fds is not None and (level, what) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                fds.extend(array.array("i", numbers))
        if not data:
            raise ConnectionResetError("closed during the handshake")
        return data

    async def _await_input(self, *, is_mid_record: bool) -> None:
        if not (is_mid_record or (self._stream.tls and lib.kf_tls_is_mid_record(self._stream.tls))):
            self._for_the_rest = None
            return await self._wire.wait(POLLIN)
        self._for_the_rest = self._for_the_rest or Deadline(self._patience)
        if not (seconds := self._for_the_rest.time_left):
            raise OSError(errno.ETIME, "a record of the handshake stopped halfway")
        await self._wire.wait(POLLIN, seconds)

    async def _flush(self) -> None:
        while not self._check(lib.kf_tls_flush(self._stream.tls)):
            await self._wire.wait(POLLOUT)

    def _check(self, result: int) -> int:
        if result < 0:
            lib.kf_tls_flush(self._stream.tls)  # The alert that tells the peer why.
            raise self._tls.explain(self._stream.tls, -result)
        return result
