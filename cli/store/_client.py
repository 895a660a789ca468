"""The job's store: serving it, and using its blocking client without stalling the loop."""

import asyncio
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from kungfu.cli._errors import LaunchError
from kungfu.cli.hosts._supervisor import Supervisor
from kungfu.cli.job._blame import Verdict
from kungfu.cluster import StoreError
from kungfu.cluster.stores import REFUSAL, RefusalMonitor, Store, StoreServer, open_store

T = TypeVar("T")

_REQUEST_TIMEOUT = 5.0
_REFUSAL_POLL_INTERVAL = 0.5


async def serve_store(address: str, port: int, job_id: str, secret: bytes) -> StoreServer:
    server = StoreServer(address, port, job_id=job_id, secret=secret)
    try:
        await server.start()
    except StoreError as error:
        raise LaunchError(
            f"{error} Another job may be using it: choose another with -port."
        ) from error
    return server


class StoreClient:
    """One connection, whose calls run in order on a thread that never holds up our exit."""

    def __init__(self, url: str, job_id: str, secret: bytes, supervisor: Supervisor) -> None:
        self.secret = secret
        self.last_error: Exception | None = None
        self._open = functools.partial(
            open_store,
            url,
            job_id=job_id,
            secret=secret,
            timeout=_REQUEST_TIMEOUT,
            family=supervisor.options.family,
        )
        self._supervisor = supervisor
        self._loop = asyncio.get_running_loop()
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._store: Store | None = None
        self._closed = False
        self._refusal_watch: asyncio.Task[None] | None = None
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
        except StoreError as error:
            raise LaunchError(str(error)) from error

    async def attempt(self, action: Callable[[Store], T], timeout: float) -> T | None:
        """For the end of a job, which a dead store must not prevent."""
        future = self.submit(action)
        done = await self._supervisor.wait(future.done, timeout)
        return future.result() if done and future.exception() is None else None

    def abort_on_refusal(self, refusals: RefusalMonitor, is_forming: Callable[[], bool]) -> None:
        """Ends a job that stays short of launchers after one with another secret came."""

        async def watch() -> None:
            while is_forming():
                with contextlib.suppress(StoreError):
                    if await self.submit(lambda _: refusals.are_fatal()) and is_forming():
                        return self._supervisor.abort(Verdict(1, REFUSAL))
                await asyncio.sleep(_REFUSAL_POLL_INTERVAL)

        self._refusal_watch = self._supervisor.spawn(watch())

    def close(self) -> None:
        self._closed = True
        if self._refusal_watch is not None:
            self._refusal_watch.cancel()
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
                self._store = self._open()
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
