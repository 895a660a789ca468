"""The thread that completes futures and runs their callbacks, one call at a time and in order."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol

# It outlasts the gap between training steps, so that a step does not pay for starting a thread.
_IDLE_SECONDS = 10.0


class Completable(Protocol):
    """What the completer needs of a `Work`."""

    is_awaited: bool

    def complete(self) -> None: ...
    def release_waiters(self) -> None: ...


class Completer:
    """Completes calls in order, on a thread that starts on demand and ends when idle.

    `threads` collects the running threads, for the owner to join before Python ends.
    """

    def __init__(self, threads: set[threading.Thread], *, lingers: bool) -> None:
        self._threads, self._lingers = threads, lingers
        self.on_start: Callable[[threading.Thread], None] = lambda thread: None
        self._waiting: deque[Completable] = deque()
        self._changed = threading.Condition()
        self.thread: threading.Thread | None = None
        self._work: Completable | None = None  # the one that the thread is completing
        self._callback: object = None
        self.is_busy = False

    @property
    def is_current(self) -> bool:
        thread = self.thread
        return thread is not None and thread.ident == threading.get_ident()

    @property
    def blocking_callback(self) -> object:
        """The same object for as long as one callback holds up calls or a wait, or else None."""
        is_awaited = (work := self._work) is not None and work.is_awaited
        return self._callback if self._waiting or is_awaited else None

    def mark(self, *, in_callback: bool) -> None:
        """Says whether this thread is in a callback, or in a call, which has its own deadline."""
        if self.is_current:
            self._callback = object() if in_callback else None

    def take(self, work: Completable) -> None:
        with self._changed:
            if self.thread is None:
                self._start_thread()
            self._waiting.append(work)
            self.is_busy = True
            self._changed.notify_all()

    def catch_up(self, work: Completable) -> None:
        """Completes calls up to `work` at once, for a callback that needs it."""
        while (earlier := self._next_up_to(work)) is not None:
            earlier.complete()
        work.complete()

    def skip_callback(self) -> None:
        """Goes on with a new thread if a callback blocks. For a group whose calls can only fail."""
        with self._changed:
            if self.blocking_callback is not None and self._work is not None:
                self._work.release_waiters()
                self._start_thread()

    def wind_down(self, seconds: float) -> None:
        """Gives what it holds `seconds` to complete. The thread ends as soon as that has."""
        with self._changed:
            self._lingers = False
            self._changed.notify_all()
            if not self.is_current:
                self._changed.wait_for(
                    lambda: not self.is_busy, min(seconds, threading.TIMEOUT_MAX)
                )

    def _start_thread(self) -> None:
        self._threads -= {old for old in tuple(self._threads) if not old.is_alive()}
        # A daemon, because the interpreter joins other threads before calls can be ended.
        thread = threading.Thread(target=self._serve, name="kungfu-futures", daemon=True)
        thread.start()
        self.thread, self._callback = thread, None
        self._threads.add(thread)
        self.on_start(thread)

    def _serve(self) -> None:
        while (work := self._next()) is not None:
            work.complete()
            del work  # Its tensors must not outlive it while this thread is idle.

    def _next(self) -> Completable | None:
        with self._changed:
            if not self.is_current:
                return None
            self._work = self._callback = None
            if not self._waiting:
                self.is_busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting or not self._lingers, _IDLE_SECONDS)
            if self._waiting:
                self._work = self._waiting.popleft()
                return self._work
            self.thread = None
            return None

    def _next_up_to(self, work: Completable) -> Completable | None:
        with self._changed:
            return self._waiting.popleft() if work in self._waiting else None
