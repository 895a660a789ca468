"""Deadlines and stall timers. They have no thread or loop: their owner checks them."""

from collections.abc import Callable
from time import monotonic

# Gets the limit that has passed, in seconds.
OnLimit = Callable[[float], None]


class Deadline:
    """Passes `timeout` seconds after `started`, which is now by default."""

    def __init__(self, timeout: float, started: float | None = None) -> None:
        self.timeout = timeout
        self.started = monotonic() if started is None else started

    @property
    def waited(self) -> float:
        return monotonic() - self.started

    @property
    def time_left(self) -> float:
        return max(self.timeout - self.waited, 0.0)


class StallTimer(Deadline):
    """Warns about a call that waits too long, then times it out.

    There is no warning if `stall_warning` is 0, or not less than `timeout`.
    """

    def __init__(self, timeout: float, stall_warning: float, started: float | None = None) -> None:
        super().__init__(timeout, started)
        self._stall_warning = stall_warning

    @property
    def limit(self) -> float:
        """The length of wait at which it next acts."""
        return self._stall_warning if 0 < self._stall_warning < self.timeout else self.timeout

    @property
    def due_in(self) -> float:
        """The seconds until it next acts."""
        return max(self.limit - self.waited, 0.0)

    def check(self, warn: OnLimit, time_out: OnLimit = lambda seconds: None) -> None:
        """Calls whichever is due: `warn` only once, and `time_out` at each check from then on."""
        if self.due_in:
            return
        if (limit := self.limit) < self.timeout:
            self._stall_warning = 0
            warn(limit)
        else:
            time_out(limit)
