"""Deadlines and stall timers. They have no thread or loop: their owner checks them.

So a blocking call wakes no other thread.
"""

from time import monotonic

__all__ = ["Deadline", "StallTimer"]

# A look at a deadline that comes this much too late shows that the process was not running.
_LATE_SECONDS = 2.0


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
    """A call's deadline, and the time before it at which to warn that the call waits too long."""

    def __init__(self, timeout: float, stall_warning: float, started: float | None = None) -> None:
        super().__init__(timeout, started)
        self._stall_warning = stall_warning  # 0 for none.
        self._looked_at = self.started

    @property
    def waited(self) -> float:
        """Leaves out a gap in which the deadline passed unseen, as when a job is suspended."""
        now, deadline = monotonic(), self.started + self.timeout
        if self._looked_at < deadline < now - _LATE_SECONDS:
            self.started += now - self._looked_at
        self._looked_at = now
        return now - self.started

    @property
    def limit(self) -> float:
        """The length of wait at which the warning is due, or else the deadline."""
        return self._stall_warning if 0 < self._stall_warning < self.timeout else self.timeout

    @property
    def due_in(self) -> float:
        return max(self.limit - self.waited, 0.0)

    def take_warning(self) -> float | None:
        """The seconds to warn of, if the warning is due. It is given only once."""
        if self.due_in or (seconds := self.limit) == self.timeout:
            return None
        self._stall_warning = 0
        return seconds
