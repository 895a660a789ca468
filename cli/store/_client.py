"""Using the store's blocking client without stalling the loop."""

import asyncio
import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from kungfu.cli._errors import LaunchError
from kungfu.cli.hosts import Supervisor
from kungfu.cluster import StoreError
from kungfu.cluster.membership import RefusedError
from kungfu.cluster.stores import Store, open_store

T = TypeVar("T")

_REQUEST_TIMEOUT = 5.0


class StoreAccess(NamedTuple):
    """All that it takes to use a job's store."""

    url: str
    job_id: str
    secret: bytes

    def open(self, family: socket.AddressFamily = socket.AF_UNSPEC) -> Store:
        url, job_id, secret = self
        return open_store(
            url, job_id=job_id, secret=secret, timeout=_REQUEST_TIMEOUT, family=family
        )


class StoreClient:
    """One connection, whose calls run in order on a thread that never holds up our exit."""

    def __init__(self, access: StoreAccess, supervisor: Supervisor) -> None:
        self.last_error: Exception | None = None
        self._access = access
        self._supervisor = supervisor
        self._loop = asyncio.get_running_loop()
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._store: Store | None = None
        self._closed = False
        self.connected = self.submit(lambda store: None)
        threading.Thread(target=self._run, name="kungfu-store-client", daemon=True).start()

    def submit(self, action: Callable[[Store], T]) -> "asyncio.Future[T]":
        future: asyncio.Future[T] = self._loop.create_future()
        self._calls.put((action, future))
        return future

    async def call(self, action: Callable[[Store], T]) -> T:
        """Waits for `action`, unless the job is aborted first."""
        future = self.submit(action)
        await self._supervisor.wait_unless_aborted(future.done)
        try:
            return future.result()
        except (StoreError, RefusedError) as error:
            raise LaunchError(str(error)) from error

    async def attempt(self, action: Callable[[Store], T], timeout: float) -> T | None:
        """Like `call`, but gives None after an error or `timeout`. For the end of a job."""
        future = self.submit(action)
        done = await self._supervisor.wait(future.done, timeout)
        return future.result() if done and future.exception() is None else None

    def close(self) -> None:
        self._closed = True
        self._calls.put(None)

    def _run(self) -> None:
        while (call := self._calls.get()) and not self._closed:
            action, future = call
            outcome: tuple[Any, Exception | None]
            try:
                outcome = action(self._connect()), None
            except Exception as error:
                outcome = None, error
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self._loop.call_soon_threadsafe(self._settle, future, *outcome)
        if self._store is not None:
            self._store.close()

    def _connect(self) -> Store:
        while self._store is None:
            started = time.monotonic()
            try:
                self._store = self._access.open(self._supervisor.options.family)
            except StoreError as error:
                # A refusal comes at once. Only a store that is not up yet uses all of the time.
                if self._closed or time.monotonic() - started < _REQUEST_TIMEOUT:
                    raise
                self.last_error = (
                    error.__cause__ if isinstance(error.__cause__, StoreError) else error
                )
        self.last_error = None
        return self._store

    def _settle(self, future: "asyncio.Future[Any]", result: Any, error: Exception | None) -> None:
        if future.cancelled():
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
            future.exception()  # Not every caller looks, and asyncio would complain.
        self._supervisor.notify()
