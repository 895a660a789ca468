"""Finds the ranks that a stalled collective waits for, to name them in its warning and timeout."""

import logging
from typing import Any

from kungfu.collective.engine._engine import Engine
from kungfu.collective.membership import Cause
from kungfu.native import lib
from kungfu.native.formatting import name_ranks
from kungfu.transport.timers import Deadline, StallTimer

logger = logging.getLogger("kungfu")

# The ranks are asked ahead of time, so that the answers are in when they are needed.
_LONGEST_LEAD, _SHORTEST_LEAD = 1.0, 0.1


class MissingRankFinder:
    """Warns about a stalled collective, then times it out. It first asks who has made the call."""

    def __init__(self, engine: Engine, label: str, timer: StallTimer) -> None:
        self._engine, self._label, self._timer = engine, label, timer
        self._has_timed_out = False
        self._answers: Deadline | None = None  # None while no query is open.

    def check(self, call: Any) -> float:
        """Takes the `kf_call`. Returns the seconds until it next has something to do."""
        engine, timer = self._engine, self._timer
        if self._has_timed_out:
            return _LONGEST_LEAD
        if self._answers is None:
            lead = max(_SHORTEST_LEAD, min(_LONGEST_LEAD, timer.limit / 2))
            if (pause := timer.due_in - lead) > 0:
                return pause
            if not engine.stalls.may_ask(is_timeout=timer.limit == timer.timeout):
                # The calls that have asked warn for this one, or time the whole group out.
                return 0.0 if timer.take_warning() else timer.due_in or lead
            # Once all have agreed, the only question left is who still answers: key 0.
            self._key = 0 if lib.kf_call_is_agreed(call) else call.key
            self._query = engine.membership.query_number(self._key)
            self._answers = Deadline(lead)
            engine.call_on_loop(engine.membership.ask_who_called, self._key, self._query)
        if pause := max(timer.due_in, self._answers.time_left):
            return pause
        missing = sorted(engine.membership.missing_ranks(self._key, self._query) or ())
        rank, awaited = engine.layout.rank, self._describe(missing)
        self._answers = None
        if seconds := timer.take_warning():
            if engine.stalls.is_news(missing, timer.started):
                text = "On rank %d, %s has waited %g s%s. It raises after %g s."
                logger.warning(text, rank, self._label, seconds, awaited, timer.timeout)
        else:
            self._has_timed_out = True
            text = (
                f"{self._label} timed out after {timer.timeout:g} s{awaited}. "
                "If ranks are only slow, raise timeout= or KUNGFU_TIMEOUT."
            )
            engine.give_up(Cause("timed out", rank, text=text, missing=missing))
        return 0.0

    def _describe(self, missing: list[int]) -> str:
        if missing:
            verb = "have" if len(missing) > 1 else "has"
            state = "not made the call, or not answered" if self._key else "stopped answering"
            return f" for {name_ranks(missing)}, which {verb} {state}"
        if unconnected := self._engine.lanes.unconnected():
            return f" for a connection to {name_ranks(unconnected)}"
        gpu = " for a GPU" if self._engine.nccl.is_busy else ""
        return f"{gpu}, though every rank has made the call"
