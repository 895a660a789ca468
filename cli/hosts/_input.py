"""Reading the launcher's stdin for the worker that `-stdin` names."""

import asyncio
import contextlib
import os
import select
import threading
from collections.abc import Callable


class LauncherInput:
    """Reads a piece on request. It uses a thread, since others share a terminal's blocking mode."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._deliver: Callable[[bytes], None] | None = None

    def request(self, deliver: Callable[[bytes], None]) -> None:
        """`deliver` gets the next piece, or no data at the end. It replaces one that waits."""
        if self._deliver is None:
            threading.Thread(target=self._read, name="kungfu-input", daemon=True).start()
        self._deliver = deliver

    def _read(self) -> None:
        try:
            select.select([0], [], [])
            data = os.read(0, 65536)
        except OSError:
            data = b""
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self._on_piece, data)

    def _on_piece(self, data: bytes) -> None:
        deliver, self._deliver = self._deliver, None
        assert deliver is not None
        deliver(data)
