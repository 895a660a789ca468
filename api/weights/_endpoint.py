"""What a publisher and a subscriber share: a router on a thread of its own."""

import asyncio
import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeVar

from kungfu._core import LoopThread
from kungfu.native import KungFuError
from kungfu.transport import Router

T = TypeVar("T")

# Replies and goodbyes to a peer that is frozen are not worth more.
_CLOSE_SECONDS = 2.0


class Changes:
    """Wakes all that wait, so that they look again. Unlike a condition, it needs no lock."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def announce(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, seconds: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._event.wait()


class Endpoint:
    def __init__(self, address: str, options: dict[str, Any]) -> None:
        options = {"encrypt": True, "job_id": "weights", **options}
        self._router = Router(address, **options)
        self._changes, self._is_closed = Changes(), False
        self._lock = threading.RLock()  # A signal handler may close it.
        self._thread = LoopThread("kungfu-weights")
        try:
            self._thread.run(self._start())
        except BaseException:
            self._stop()
            raise
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop()

    async def _start(self) -> None:
        await self._router.start()

    async def _finish(self) -> None:
        await self._router.close(timeout=_CLOSE_SECONDS)

    def _run(self, call: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> T:
        self._refuse_if_unusable()
        try:
            return self._thread.run(call(*arguments))
        except KungFuError:
            self._refuse_if_unusable()  # Another thread may have closed it.
            raise

    def _refuse_if_unusable(self) -> None:
        if not self._is_usable:
            state = "is closed" if self._is_closed else "belongs to the parent of this process"
            raise KungFuError(f"this {type(self).__name__} {state}. Make a new one.")

    @property
    def _is_usable(self) -> bool:
        return not self._is_closed and os.getpid() == self._thread.process

    def _stop(self) -> None:
        if not self._is_usable:
            return
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            atexit.unregister(self.close)
            try:
                self._thread.run(self._finish())
            finally:
                self._thread.stop()
