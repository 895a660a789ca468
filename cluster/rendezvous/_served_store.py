"""The store that rank 0 serves when no launcher does."""

import asyncio
import selectors
import socket
import threading
from contextlib import suppress

from kungfu.cluster.environment._job import Job
from kungfu.cluster.hosts._network import Family
from kungfu.cluster.stores._socket_server import StoreServer, listen_on_tcp, listen_on_unix
from kungfu.cluster.stores._store import replace_with_null
from kungfu.cluster.stores._url import StoreUrl
from kungfu.transport.addresses import is_loopback, resolve


class ServedStore:
    """Runs a `StoreServer` on a thread. Raises as `StoreServer.start` does."""

    def __init__(self, url: StoreUrl, job: Job, family: Family) -> None:
        if url.scheme == "unix":
            listeners = listen_on_unix(url.path)
        else:
            listeners = listen_on_tcp(_hosts_to_bind(url, job, family), url.port, family)
        self._server = StoreServer(url.host, url.port, job_id=job.job_id, secret=job.secret)
        self._listeners = listeners
        # Not epoll, whose state a forked child would share with us.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._stop = self._loop.create_future()
        self._thread = threading.Thread(target=self._run, name="kungfu-store", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stop.set_result, None)
        self._thread.join(5)

    def abandon_after_fork(self) -> None:
        replace_with_null(self._server._descriptors())

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        finally:
            self._loop.close()

    async def _serve(self) -> None:
        self._server._serve(self._listeners)
        await self._stop
        await self._server.close()


def _hosts_to_bind(url: StoreUrl, job: Job, family: Family) -> list[str]:
    # Debian maps a machine's own name to 127.0.1.1, which is not what other hosts will dial.
    with suppress(socket.gaierror):
        if not is_loopback(url.host) and all(map(is_loopback, resolve(url.host, family))):
            return [url.host, job.host]
    return [url.host]
