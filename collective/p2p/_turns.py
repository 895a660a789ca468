"""First come, first served, for each key. Unlike with a lock, taking a place does not await."""

import asyncio
from collections import deque
from collections.abc import Hashable
from typing import Self


class Turn:
    """A place in the wait list for `key`, held until it is released or the `with` block ends."""

    __slots__ = ("_key", "_line", "_lines", "_wake")

    def __init__(self, lines: "WaitLists", key: Hashable) -> None:
        self._lines, self._key = lines, key
        self._line: deque[Turn] | None = lines.setdefault(key, deque())
        self._wake: asyncio.Future[None] | None = None
        lines[key].append(self)

    def __enter__(self) -> Self:
        return self

    def release(self, *exception: object) -> None:
        """Lets the next one go, and deletes a list that is empty. It may be repeated."""
        line, self._line = self._line, None
        if line is None:
            return
        line.remove(self)
        if not line:
            del self._lines[self._key]
        elif (wake := line[0]._wake) is not None and not wake.done():
            wake.set_result(None)

    __exit__ = release

    async def wait(self) -> None:
        if self._line is not None and self._line[0] is not self:
            self._wake = asyncio.get_running_loop().create_future()
            await self._wake


WaitLists = dict[Hashable, deque[Turn]]
