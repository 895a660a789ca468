"""The thread that completes futures and runs their callbacks, one call at a time and in order."""

import threading
from collections import deque

from kungfu._backend._work import Work

# It outlasts the gap between training steps, so that a step does not pay for starting a thread.
_IDLE_SECONDS = 10.0


class Completer:
    """`threads` collects the running threads, for the owner to join before Python ends."""

    def __init__(self, threads: set[threading.Thread], *, lingers: bool) -> None:
        self._threads, self._lingers = threads, lingers
        self._waiting: deque[Work] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self.is_busy = False

    @property
    def is_current(self) -> bool:
        return self._thread is not None and self._thread.ident == threading.get_ident()

    def take(self, work: Work) -> None:
        with self._changed:
            if self._thread is None:
                self._threads -= {old for old in tuple(self._threads) if not old.is_alive()}
                # A daemon, because the interpreter joins other threads before calls can be ended.
                thread = threading.Thread(target=self._serve, name="kungfu-futures", daemon=True)
                thread.start()
                self._thread = thread
                self._threads.add(thread)
            self._waiting.append(work)
            self.is_busy = True
            self._changed.notify_all()

    def catch_up(self, work: Work) -> None:
        """For a callback that needs `work`, which nobody else would then complete."""
        while work in tuple(self._waiting):
            self._waiting.popleft().complete()
        work.complete()

    def wind_down(self, seconds: float) -> None:
        """Gives what it holds `seconds` to complete. The thread ends as soon as that has."""
        with self._changed:
            self._lingers = False
            self._changed.notify_all()
            if not self.is_current:
                self._changed.wait_for(lambda: not self.is_busy, seconds)

    def _serve(self) -> None:
        while self._has_more():
            self._waiting.popleft().complete()

    def _has_more(self) -> bool:
        with self._changed:
            if not self._waiting:
                self.is_busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting or not self._lingers, _IDLE_SECONDS)
            if not self._waiting:
                self._thread = None
            return bool(self._waiting)
