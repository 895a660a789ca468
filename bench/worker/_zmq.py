"""A PAIR socket of pyzmq, on asyncio."""

from functools import partial

import zmq
import zmq.asyncio

from kungfu.bench.worker._endpoints import Endpoint
from kungfu.transport import join_address


class ZmqEndpoint(Endpoint):
    version = f"ZeroMQ {zmq.zmq_version()} (pyzmq {zmq.__version__})"

    async def listen(self, host: str) -> str:
        self._socket = zmq.asyncio.Context().socket(zmq.PAIR)
        self._socket.ipv6 = ":" in host
        self._socket.hwm = 0  # The default of 1,000 messages would interrupt a stream.
        self._socket.bind(f"tcp://{join_address(host, 0)}")
        return self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    async def connect(self, peer: str, is_client: bool) -> None:
        socket = self._socket
        if is_client:
            socket.connect(peer)
        self.send, self.send_large = socket.send, partial(socket.send, copy=False)
        self.recv, self.recv_large = socket.recv, lambda out: socket.recv(copy=False)

    async def close(self) -> None:
        self._socket.context.destroy(linger=0)
