"""One ordinary TCP stream from rank 0 to rank 1: the most that their link carries."""

import socket
import time

_CHUNK = 1 << 20


class PlainTcp:
    def __init__(self, host: str, timeout: float) -> None:
        self._timeout = timeout
        self._listener = socket.create_server((host, 0))
        self._listener.settimeout(timeout)
        self.address = self._listener.getsockname()

    def connect(self, address: tuple[str, int] | None) -> None:
        """The sender passes the receiver's address, and the receiver None."""
        with self._listener:
            if address is None:
                self._stream = self._listener.accept()[0]
            else:
                self._stream = socket.create_connection(address, self._timeout)
        self._stream.settimeout(self._timeout)
        self._stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, nbytes: int) -> float:
        """The seconds until the receiver confirms that it has everything."""
        chunk = memoryview(bytes(_CHUNK))
        start = time.perf_counter()
        for sent in range(0, nbytes, _CHUNK):
            self._stream.sendall(chunk[: nbytes - sent])
        if not self._stream.recv(1):
            raise ConnectionError("the receiver closed the plain TCP stream")
        return time.perf_counter() - start

    def receive(self, nbytes: int) -> None:
        chunk = bytearray(_CHUNK)
        while nbytes:
            if not (count := self._stream.recv_into(chunk, min(nbytes, _CHUNK))):
                raise ConnectionError("the sender closed the plain TCP stream")
            nbytes -= count
        self._stream.sendall(b"\0")
