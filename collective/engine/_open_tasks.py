"""The table of a group's unfinished collectives. Any thread may change it, so readers copy."""

from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Protocol

from kungfu.native import lib
from kungfu.native.formatting import printable


class OpenTask(Protocol):
    """What the engine and its owners may ask of a collective that another thread has made."""

    started: float
    must_finish: bool
    is_dropped: bool

    def done(self) -> bool: ...
    def wait_at_most(self, seconds: float | None) -> bool: ...
    def is_running(self) -> bool: ...
    def unagreed_key(self) -> int | None: ...
    def finish_if_ended(self) -> None: ...
    def finish_or_watch(self) -> None: ...
    def notice_end(self) -> None: ...


class OpenTasks:
    """A group's tasks, from their start until their results are ready."""

    def __init__(self) -> None:
        # Every task that the C engine may know, which keeps its memory alive.
        self.all: set[OpenTask] = set()
        # Named tasks by their name's key, and unnamed ones of several requests by their id.
        self.keyed: dict[int, OpenTask] = {}
        # Those that the loop finishes if nobody else does, oldest first. A plain dict would pass
        # over the places of all that have gone to find its first.
        self.unattended: OrderedDict[OpenTask, None] = OrderedDict()
        # Those of them that the loop has yet to look at.
        self.unpolled: dict[OpenTask, None] = {}
        # Those that the loop tells when their call ends, by their id.
        self.watched: dict[int, OpenTask] = {}

    def reserve(self, task: OpenTask, key: int, name: str | None) -> None:
        """Gives `key` to `task`, or raises if it is taken or too many are."""
        if (holder := self.keyed.get(key)) is not None and holder in self.unattended:
            holder.finish_if_ended()
        if len(self.keyed) >= lib.KF_MAX_KEYED_CALLS:
            self.finish_ended()
        if len(self.keyed) >= lib.KF_MAX_KEYED_CALLS:
            raise ValueError(
                f"{lib.KF_MAX_KEYED_CALLS} named calls are already in flight, which is the limit. "
                "Wait for some of them, or use grouped_all_reduce."
            )
        if self.keyed.setdefault(key, task) is not task:
            raise ValueError(
                f'the name "{printable(str(name))}" is still in flight. '
                "Wait for the earlier call, or give this one another name."
            )

    def finish_ended(self) -> None:
        """Finishes every unattended task whose call has ended."""
        for task in list(self.unattended):
            task.finish_if_ended()

    def poll(self) -> None:
        """Looks at each unattended task once, so that those which wait long cost nothing more."""
        for task in list(self.unpolled):
            self.unpolled.pop(task, None)
            task.finish_or_watch()

    def finish_oldest(self) -> None:
        """Keeps dropped calls from piling up between the loop's polls: two go for each new one."""
        for task in self._oldest(2):
            if task.is_dropped:
                task.finish_if_ended()

    def finish_started_before(self, started: float) -> None:
        """Waits for the unattended tasks that were started before that time."""
        while self.unattended and (oldest := self._oldest(1)) and oldest[0].started < started:
            oldest[0].wait_at_most(None)
            self.unattended.pop(oldest[0], None)

    def notify(self, ids: Iterable[int]) -> None:
        """Tells these watched tasks that their calls may have ended."""
        for number in ids:
            if (task := self.watched.get(number)) is not None:
                task.notice_end()

    def _oldest(self, count: int) -> list[OpenTask]:
        while True:
            with suppress(RuntimeError):  # Another thread has changed the table.
                return list(islice(self.unattended, count))
