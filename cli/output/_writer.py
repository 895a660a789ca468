"""Writing to the launcher's stdout or stderr, which may be slow, full or closed."""

import asyncio
import contextlib
import os
import queue
import select
import threading
import time
from collections.abc import Callable

_HIGH_WATER = 1 << 20


class OutputWriter:
    """Writes on a thread, so that a stuck reader delays no signal, timeout or failure.

    Making the descriptor non-blocking instead would break the other programs that share it.
    """

    def __init__(self, descriptor: int, on_change: Callable[[], None]) -> None:
        self.descriptor = descriptor
        self.error: OSError | None = None
        self.unwritten = 0
        self.last_progress = time.monotonic()
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._queue: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._closed = False
        threading.Thread(target=self._write_all, name="kungfu-output", daemon=True).start()

    @property
    def congested(self) -> bool:
        return self.unwritten > _HIGH_WATER

    def write(self, data: bytes) -> None:
        if data and self.error is None:
            if not self.unwritten:
                self.last_progress = time.monotonic()
            self.unwritten += len(data)
            self._queue.put(data)
            if self.congested:
                self._on_change()

    def close(self) -> None:
        self._closed = True
        self._queue.put(b"")

    def _write_all(self) -> None:
        error = None
        while (data := self._queue.get()) and not self._closed:
            try:
                if error is None:
                    self._write(memoryview(data))
            except OSError as failure:
                error = failure
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                self._loop.call_soon_threadsafe(self._written, len(data), error)

    def _write(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self.descriptor, data[:16384]) :]
                self.last_progress = time.monotonic()
            except BlockingIOError:
                select.select([], [self.descriptor], [])

    def _written(self, size: int, error: OSError | None) -> None:
        self.unwritten -= size
        self.error = error
        self._on_change()
