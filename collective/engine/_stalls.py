"""What a group's stalled calls share, so that thousands of them make little noise."""

import math
from collections import deque
from time import monotonic

# A query floods the group. Calls that stall together most likely have one cause.
_QUERIES_PER_SECOND = 16


class Stalls:
    """Limits queries for missing ranks, and gives one warning for each cause. For any thread."""

    def __init__(self) -> None:
        # For warnings and for timeouts, apart, so that the first cannot hold up the second.
        self._asked = [deque([-math.inf], _QUERIES_PER_SECOND) for _ in range(2)]
        self._warned: dict[tuple[int, ...], float] = {}

    def may_ask(self, *, is_timeout: bool) -> bool:
        asked, now = self._asked[is_timeout], monotonic()
        if may := now - asked[0] >= 1:
            asked.append(now)
        return may

    def is_news(self, missing: list[int], started: float) -> bool:
        """Whether no warning has named these ranks since a call that waits for them started."""
        if is_news := self._warned.get(tuple(missing), -math.inf) < started:
            self._warned[tuple(missing)] = monotonic()
        return is_news
