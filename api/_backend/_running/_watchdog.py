"""Times out the calls that are queued behind a future's callback.

A callback that waits for one of them would wait for ever, inside PyTorch, where nothing shows it.
It cannot be told from a slow one, so letting the calls overtake it would pair them differently on
different ranks. They get the usual warning instead, and then fail with the whole group.
"""

import logging
from functools import partial
from threading import Thread

from kungfu._backend._running._work import Completer
from kungfu.collective.engine import Engine
from kungfu.collective.membership import Cause
from kungfu.transport.timers import StallTimer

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
        self.is_stopped = self._has_timed_out = False
        self._callback: object = None
        completer.on_start = partial(engine.call_on_loop, self._poll)

    def _poll(self, thread: Thread) -> None:
        """Checks for a blocked callback, again and again until the completer drops `thread`."""
        engine, completer, rank = self._engine, self._completer, self._engine.layout.rank
        if self.is_stopped or thread is not completer.thread:
            return
        callback = completer.blocking_callback
        if callback is None or callback is not self._callback:
            self._callback, self._timer = callback, StallTimer(engine.timeout, engine.stall_warning)
        elif self._has_timed_out:
            completer.skip_callback()
        elif seconds := self._timer.take_warning():
            logger.warning("On rank %d, %s", rank, _STALLED.format(seconds))
        elif self._timer.waited >= engine.timeout:  # `set_timeout` may have changed it.
            self._has_timed_out, text = True, _STALLED.format(engine.timeout)
            engine.give_up(Cause("timed out", rank, text=text, missing=[rank]))
            completer.skip_callback()
        engine.loop.call_later(min(_LONGEST_PAUSE, engine.timeout / 4), self._poll, thread)
