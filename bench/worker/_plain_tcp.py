"""One ordinary TCP stream from rank 0 to rank 1: the most that their link carries."""

import socket

from kungfu.bench._control import ControlMessage
from kungfu.bench.worker._kungfu import KungFuRank
from kungfu.bench.worker._rank import take_samples
from kungfu.bench.workload import Case, Variant

_PORT = 23000  # free, since each rank has a network namespace of its own
_CHUNK = 1 << 20


class PlainTcpRank(KungFuRank):
    """A rank that times a plain socket, and uses KungFu only for barriers."""

    def __init__(self, receiver: str) -> None:
        super().__init__()
        self._chunk = memoryview(bytearray(_CHUNK))
        if self.rank == 1:
            with socket.create_server((receiver, _PORT)) as listener:
                self.barrier()
                self._stream = listener.accept()[0]
        else:
            self.barrier()
        if self.rank == 0:
            self._stream = socket.create_connection((receiver, _PORT))
        if self.rank < 2:
            self._stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def measure(self, case: Case, variant: Variant, samples: int) -> ControlMessage:
        """Sends as many bytes as the case must over a link, so bus bandwidths compare directly."""
        nbytes = round(case.nbytes * case.bus_factor(self.size))
        transfer = self._send if self.rank == 0 else self._receive
        turns = range(case.operations if self.rank < 2 else 0)
        return take_samples(samples, lambda: [transfer(nbytes) for _ in turns], self.barrier)

    def _send(self, nbytes: int) -> None:
        """Returns when the receiver confirms that it has everything."""
        for sent in range(0, nbytes, _CHUNK):
            self._stream.sendall(self._chunk[: nbytes - sent])
        if not self._stream.recv(1):
            raise ConnectionError("the receiver closed the plain TCP stream")

    def _receive(self, nbytes: int) -> None:
        while nbytes:
            if not (count := self._stream.recv_into(self._chunk[:nbytes])):
                raise ConnectionError("the sender closed the plain TCP stream")
            nbytes -= count
        self._stream.sendall(b"\0")
