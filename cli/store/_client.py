"""Reaching a job's store, and using its blocking client without stalling the loop."""

import os
import queue
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from kungfu.cli._errors import CommandLineError, LaunchError
from kungfu.cli._supervisor import Supervisor
from kungfu.cluster import StoreError, StoreUnreachableError
from kungfu.cluster.environment import UNNAMED_JOB
from kungfu.cluster.membership import RefusedError
from kungfu.cluster.stores import Store, open_store, parse_store_url
from kungfu.transport.threads import complete

T = TypeVar("T")

_REQUEST_TIMEOUT = 5.0


class StoreAccess(NamedTuple):
    """All that it takes to use a job's store."""

    url: str
    job_id: str
    secret: bytes

    def open(self, family: int = socket.AF_UNSPEC, timeout: float = _REQUEST_TIMEOUT) -> Store:
        url, job, secret = self
        return open_store(url, job_id=job, secret=secret, timeout=timeout, family=family)


def choose_job_id(given: str | None, rendezvous: str | None, *, is_private: bool) -> str:
    """The given id, or a default. A job is private if no other command needs to know its id."""
    if given:
        return given
    if is_private:
        return f"job-{os.urandom(6).hex()}"
    if rendezvous and parse_store_url(rendezvous).is_shared:
        raise CommandLineError(
            "jobs share that store, and are found in it by name. Give -job-id or set "
            "KUNGFU_JOB_ID: the same on every host, and another for each job"
        )
    return UNNAMED_JOB


class StoreClient:
    """One connection, whose calls run in order on a thread that never holds up our exit."""

    def __init__(self, access: StoreAccess, supervisor: Supervisor) -> None:
        self.last_error: Exception | None = None
        self._access = access
        self._supervisor = supervisor
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._store: Store | None = None
        self._closed = False
        self.connected = self.submit(lambda store: None)
        threading.Thread(target=self._run_calls, name="kungfu-store-client", daemon=True).start()

    def submit(self, action: Callable[[Store], T]) -> Future[T]:
        future: Future[T] = self._supervisor.new_future()
        self._calls.put((future, lambda: action(self._connect())))
        return future

    async def run(self, action: Callable[[Store], T]) -> T:
        future = self.submit(action)
        await self._supervisor.wait(future.done)
        return future.result()

    async def call(self, action: Callable[[Store], T]) -> T:
        """Like `run`, but raises `LaunchError`, also if the job is aborted first."""
        future = self.submit(action)
        await self._supervisor.wait_unless_aborted(future.done)
        try:
            return future.result()
        except (StoreError, RefusedError) as error:
            raise LaunchError(str(error)) from error

    async def attempt(self, action: Callable[[Store], T], timeout: float) -> T | None:
        """Like `run`, but gives None after an error or `timeout`. For the end of a job."""
        future = self.submit(action)
        done = await self._supervisor.wait(future.done, timeout)
        return future.result() if done and future.exception() is None else None

    def close(self) -> None:
        self._closed = True
        self._calls.put(None)

    def _run_calls(self) -> None:
        while (call := self._calls.get()) and not self._closed:
            complete(*call)
        if self._store is not None:
            self._store.close()

    def _connect(self) -> Store:
        while self._store is None:
            try:
                self._store = self._access.open(self._supervisor.options.family)
                self._store.timeout = self._supervisor.options.longest_silence
            except StoreUnreachableError as error:
                if self._closed:
                    raise
                cause = error.__cause__
                self.last_error = cause if isinstance(cause, StoreError) else error
        self.last_error = None
        return self._store
