"""The stdin of the one worker that gets the launcher's."""

from __future__ import annotations

import os
import selectors
from collections.abc import Callable
from typing import IO


class WorkerInput:
    """Writes one piece at a time, and calls `ask` for the next. So none piles up."""

    def __init__(
        self, pipe: IO[bytes], selector: selectors.BaseSelector, ask: Callable[[], None]
    ) -> None:
        self._pipe = pipe
        self._selector = selector
        self._ask = ask
        self._unsent = b""
        os.set_blocking(pipe.fileno(), False)
        ask()

    def deliver(self, data: bytes) -> None:
        """No data is the end of the input."""
        if not data:
            self.close()
        elif not self._pipe.closed:
            if not self._unsent:
                self._selector.register(self._pipe, selectors.EVENT_WRITE, self._write)
            self._unsent += data

    def close(self) -> None:
        if self._unsent:
            self._selector.unregister(self._pipe)
        self._unsent = b""
        self._pipe.close()

    def _write(self, events: int) -> None:
        if not self._unsent:
            return
        try:
            self._unsent = self._unsent[os.write(self._pipe.fileno(), self._unsent) :]
        except BlockingIOError:
            return
        except OSError:
            return self.close()
        if not self._unsent:
            self._selector.unregister(self._pipe)
            self._ask()
