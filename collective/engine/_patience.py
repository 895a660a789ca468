"""What happens as a wait grows long: a warning that names the missing ranks, then a timeout."""

import logging
import time

from kungfu.collective.engine._call import Call
from kungfu.collective.engine._engine import Engine
from kungfu.collective.membership import Cause
from kungfu.native import lib
from kungfu.native.formatting import name_ranks

logger = logging.getLogger("kungfu")

# The roll is called ahead of time, so that the answers are in when they are needed.
_LONGEST_LEAD, _SHORTEST_LEAD = 1.0, 0.1


class Patience:
    """One alarm at a time: first the warning, if it comes before the deadline."""

    def __init__(self, engine: Engine, started: float) -> None:
        self._engine, self._started = engine, started
        self._has_warned = self._has_given_up = False
        self._roll_call: tuple[int, int] | None = None
        self._answers_due = 0.0

    def check(self, call: Call, label: str, timeout: float) -> float:
        """Returns the seconds until it next has something to do."""
        engine, now = self._engine, time.monotonic()
        is_warning = not self._has_warned and 0 < engine.stall_warning < timeout
        limit = engine.stall_warning if is_warning else timeout
        alarm = self._started + limit
        if self._has_given_up:
            return _LONGEST_LEAD
        if self._roll_call is None:
            lead = max(_SHORTEST_LEAD, min(_LONGEST_LEAD, limit / 2))
            if now < alarm - lead:
                return alarm - lead - now
            # Once all have agreed, the only question left is who still answers: key 0.
            key = 0 if lib.kf_call_is_agreed(call.native) else call.native.key
            self._roll_call = key, engine.membership.roll_call_occasion(key)
            self._answers_due = now + lead
            engine.call_on_loop(engine.membership.call_roll, *self._roll_call)
        if now < (due := max(alarm, self._answers_due)):
            return due - now
        missing = engine.membership.absent(*self._roll_call) or set()
        waiting = self._waiting_for(missing, is_agreed=self._roll_call[0] == 0)
        self._roll_call = None
        if is_warning:
            self._has_warned = True
            logger.warning(
                "On rank %d, %s has waited %g s%s. It raises after %g s.",
                *(engine.layout.rank, label, limit, waiting, timeout),
            )
        else:
            self._has_given_up = True
            text = (
                f"{label} timed out after {timeout:g} s{waiting}. If ranks are only slow, "
                "raise timeout= or KUNGFU_TIMEOUT."
            )
            engine.give_up(
                Cause("timed out", engine.layout.rank, text=text, missing=sorted(missing))
            )
        return 0.0

    def _waiting_for(self, missing: set[int], *, is_agreed: bool) -> str:
        if missing:
            state = "stopped answering" if is_agreed else "not made the call, or not answered"
            return (
                f" for {name_ranks(missing)}, which {'have' if len(missing) > 1 else 'has'} {state}"
            )
        if unconnected := self._engine.lanes.unconnected():
            return f" for a connection to {name_ranks(unconnected)}"
        return ", though every rank has made the call"
