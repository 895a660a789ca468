"""The store that rank 0 serves when no launcher does."""

import asyncio
import selectors
import socket
import threading

from kungfu.cluster.environment._job import Job
from kungfu.cluster.network._server import listen_on_tcp
from kungfu.cluster.stores._socket_protocol import abstract_address
from kungfu.cluster.stores._socket_server import StoreServer, explaining_listen_errors
from kungfu.cluster.stores._url import StoreUrl
from kungfu.transport.addresses import is_loopback, resolve


class StoreServerThread:
    """Runs a `StoreServer` on a thread. Raises as `StoreServer.start` does."""

    def __init__(self, url: StoreUrl, job: Job, family: int) -> None:
        self._server = StoreServer(url.host, url.port, job_id=job.job_id, secret=job.secret)
        with explaining_listen_errors(str(url), url.port):
            self._server.listeners = _listen(url, job, family)
        # Not epoll, whose state a forked child would share with us.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._stop = self._loop.create_future()
        self._thread = threading.Thread(target=self._run, name="kungfu-store", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stop.set_result, None)
        self._thread.join(5)

    def abandon_after_fork(self) -> None:
        self._server.abandon_after_fork()

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        finally:
            self._loop.close()

    async def _serve(self) -> None:
        await self._server.start()
        await self._stop
        await self._server.close()


def _listen(url: StoreUrl, job: Job, family: int) -> list[socket.socket]:
    if url.scheme == "unix":
        address = abstract_address(url.path)
        return [socket.create_server(address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)]
    hosts = [url.host]
    # Debian maps a machine's own name to 127.0.1.1, which is not what other hosts will dial.
    if not is_loopback(url.host) and all(map(is_loopback, resolve(url.host, family))):
        hosts.append(job.host)
    return listen_on_tcp(hosts, url.port, family)
