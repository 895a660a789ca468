"""One ordinary TCP stream from rank 0 to rank 1: the most that their link carries."""

import socket
import time

from kungfu.bench._control import ControlMessage
from kungfu.bench.worker._adapter import Adapter

_CHUNK = 1 << 20


class PlainTcpCommands:
    """The commands of a rank that make and time the stream."""

    adapter: Adapter

    def listen(self, hosts: list[str], timeout: float) -> ControlMessage:
        self._listener = socket.create_server((hosts[self.adapter.rank], 0))
        self._listener.settimeout(timeout)
        return {"address": self._listener.getsockname()}

    def connect(self, host: str, port: int) -> ControlMessage:
        with self._listener as listener:
            if self.adapter.rank > 1:
                return {}
            if self.adapter.rank == 1:
                self._stream = listener.accept()[0]
            else:
                self._stream = socket.create_connection((host, port), listener.gettimeout())
            self._stream.settimeout(listener.gettimeout())
        self._stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return {}

    def stream(self, nbytes: int, samples: int) -> ControlMessage:
        if self.adapter.rank == 0:
            return {"seconds": [self._send(nbytes) for _ in range(samples)]}
        for _ in range(samples if self.adapter.rank == 1 else 0):
            self._receive(nbytes)
        return {}

    def _send(self, nbytes: int) -> float:
        """The seconds until the receiver confirms that it has everything."""
        chunk = memoryview(bytes(_CHUNK))
        start = time.perf_counter()
        for sent in range(0, nbytes, _CHUNK):
            self._stream.sendall(chunk[: nbytes - sent])
        if not self._stream.recv(1):
            raise ConnectionError("the receiver closed the plain TCP stream")
        return time.perf_counter() - start

    def _receive(self, nbytes: int) -> None:
        chunk = bytearray(_CHUNK)
        while nbytes:
            if not (count := self._stream.recv_into(chunk, min(nbytes, _CHUNK))):
                raise ConnectionError("the sender closed the plain TCP stream")
            nbytes -= count
        self._stream.sendall(b"\0")
