"""The deadline of calls that are queued behind a future's callback.

A callback that waits for one of them would wait for ever, inside PyTorch, where nothing shows it.
It cannot be told from a slow one, so letting the calls overtake it would pair them differently on
different ranks. They get the usual warning instead, and then fail with the whole group.
"""

import logging
import time

from kungfu._backend._completer import Completer
from kungfu.collective.engine import Engine
from kungfu.collective.membership import Cause

logger = logging.getLogger("kungfu")

_LONGEST_PAUSE = 1.0
_ADVICE = (
    "A callback must not wait for a later call's future, nor for a thread that is using the "
    "group. Chain futures with then() or collect_all()."
)


class Watchdog:
    """Runs on the router's loop, for as long as the completer has a thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_watching = self._has_warned = self._has_given_up = self._is_stopped = False
        self._obstacle: object = None
        self._since = 0.0

    def watch(self, completer: Completer) -> None:
        """For any thread."""
        self._engine.call_on_loop(self._begin, completer)

    def stop(self) -> None:
        self._is_stopped = True

    def _begin(self, completer: Completer) -> None:
        if not self._is_watching:
            self._look(completer)

    def _look(self, completer: Completer) -> None:
        self._is_watching = completer.is_serving and not self._is_stopped
        if not self._is_watching:
            return
        obstacle, now = completer.obstacle, time.monotonic()
        if obstacle is None or obstacle is not self._obstacle:
            self._obstacle, self._since, self._has_warned = obstacle, now, False
        else:
            self._object(completer, now - self._since)
        pause = min(_LONGEST_PAUSE, self._engine.timeout / 4)
        self._engine.loop.call_later(pause, self._look, completer)

    def _object(self, completer: Completer, seconds: float) -> None:
        engine, rank = self._engine, self._engine.layout.rank
        text = f"a future's callback has held up the group's calls for {seconds:.1f} s. {_ADVICE}"
        if 0 < engine.stall_warning <= seconds and not self._has_warned:
            self._has_warned = True
            logger.warning("On rank %d, %s", rank, text)
        if seconds >= engine.timeout and not self._has_given_up:
            self._has_given_up = True
            engine.give_up(Cause("timed out", rank, text=text, missing=[rank]))
        if self._has_given_up:
            completer.pass_obstacle()
