"""Times out the calls that are queued behind a future's callback.

A callback that waits for one of them would wait for ever, inside PyTorch, where nothing shows it.
It cannot be told from a slow one, so letting the calls overtake it would pair them differently on
different ranks. They get the usual warning instead, and then fail with the whole group.
"""

import logging
from functools import partial

from kungfu._backend._running._completer import Completer
from kungfu.collective.engine import Engine
from kungfu.collective.membership import Cause
from kungfu.collective.waiting import StallTimer

logger = logging.getLogger("kungfu")

_LONGEST_PAUSE = 1.0
_STALLED = (
    "a future's callback has held up the group's calls for {:.1f} s. "
    "A callback must not wait for a later call's future, nor for a thread that is using the "
    "group. Chain futures with then() or collect_all()."
)


class CallbackWatchdog:
    """Keeps a stall timer on the completer's callbacks. It runs on the router's loop."""

    def __init__(self, engine: Engine, completer: Completer) -> None:
        self._engine, self._completer = engine, completer
        self._is_watching = self._has_timed_out = self._is_stopped = False
        self._callback: object = None
        completer.on_start = partial(engine.call_on_loop, self._watch)

    def stop(self) -> None:
        self._is_stopped = True

    def _watch(self) -> None:
        """Polls for as long as the completer has a thread."""
        if not self._is_watching:
            self._poll()

    def _poll(self) -> None:
        engine = self._engine
        self._is_watching = self._completer.is_serving and not self._is_stopped
        if not self._is_watching:
            return
        callback = self._completer.blocking_callback
        if callback is None or callback is not self._callback:
            self._callback, self._timer = callback, StallTimer(engine.timeout, engine.stall_warning)
        elif self._has_timed_out:
            self._completer.skip_callback()
        else:
            self._timer.timeout = engine.timeout  # `set_timeout` may have changed it.
            self._timer.check(self._warn, self._time_out)
        engine.loop.call_later(min(_LONGEST_PAUSE, engine.timeout / 4), self._poll)

    def _warn(self, seconds: float) -> None:
        logger.warning("On rank %d, %s", self._engine.layout.rank, _STALLED.format(seconds))

    def _time_out(self, seconds: float) -> None:
        self._has_timed_out = True
        rank, text = self._engine.layout.rank, _STALLED.format(seconds)
        self._engine.give_up(Cause("timed out", rank, text=text, missing=[rank]))
        self._completer.skip_callback()
