"""What a collective or peer-to-peer call raises when the fault is not in its own arguments."""

import math
import time
from collections.abc import Iterable, Mapping

from kungfu.native import KungFuError


class _RanksError(KungFuError):
    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(sorted(ranks))


class PeerLostError(_RanksError):
    """The ranks in `.ranks` died, became unreachable, or left without making the call."""


class CollectiveTimeoutError(_RanksError):
    """The call's deadline passed. `.ranks` holds the ranks known not to have made it."""


class MismatchError(KungFuError):
    """Ranks passed arguments that do not fit together. The group stays usable.

    If a collective did not match, `.calls` maps two ranks that differ to the calls that they made.
    """

    def __init__(self, message: str, calls: Mapping[int, str] | None = None) -> None:
        super().__init__(message)
        self.calls = dict(calls or {})


class UnreportedFailure:
    """Keeps the failure of a call that nobody waited for, so that closing can raise it.

    It ignores calls that were open when the script last got an error, since it may drop those.
    """

    def __init__(self) -> None:
        self._error: BaseException | None = None
        self._started = self._last_raised = -math.inf

    def note_failure(self, error: BaseException, started: float) -> None:
        if self._started <= self._last_raised:
            self._error, self._started = error, started

    def note_raised(self) -> None:
        self._error, self._last_raised = None, time.monotonic()

    def check(self) -> None:
        if (error := self._error) is not None and self._started > self._last_raised:
            self.note_raised()
            error.args = (f"A call that nobody waited for failed: {error}",)
            raise error
