"""Gives a rank's subprocesses its rank and size. They inherit its variables, but must not join."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NoReturn

from kungfu._core._group import Group, NonMemberGroup, session_of
from kungfu.cluster.environment import Job, digest_place, discover_job, first_environ_of
from kungfu.native import KungFuError

_VARIABLE = "KUNGFU_JOINED_AS"


class ParentWorld(NonMemberGroup):
    """The world as a rank's subprocess sees it: it has its parent's numbers, and makes no call."""

    def __init__(self, rank: int, size: int, local_rank: int, local_size: int) -> None:
        super().__init__(range(size))
        self._rank, self._local = rank, (local_rank, local_size)

    def local_rank(self) -> int:
        return self._local[0]

    def local_size(self) -> int:
        return self._local[1]

    def refuse_call(self) -> NoReturn:
        raise KungFuError(
            f"This process was started by rank {self._rank}, and is not a rank itself. Make "
            "collective calls in the parent, not in DataLoader workers or other children. To run "
            "it as a job of its own, start it with kungfu-run."
        )

    _session = property(refuse_call)


class LaunchedWorld(NonMemberGroup):
    """Answers from the launcher's variables, and joins only for what they do not say."""

    def __init__(self, job: Job, join: Callable[[], Group]) -> None:
        super().__init__(range(job.size))
        self._rank, self._job, self._join = job.rank, job, join

    def local_rank(self) -> int:
        return self._join().local_rank() if self._job.local_rank is None else self._job.local_rank

    def local_size(self) -> int:
        return self._job.local_size or self._join().local_size()

    _session = property(lambda self: session_of(self._join()))


def tell_children(world: Group | None) -> None:
    """Has the processes that start from now on take our place in `world` for their own."""
    if world is None:
        os.environ.pop(_VARIABLE, None)
    elif place := digest_place(os.environ):
        numbers = os.getpid(), world.rank(), world.size(), world.local_rank(), world.local_size()
        os.environ[_VARIABLE] = " ".join([place, *map(str, numbers)])


def joined_parents_world() -> ParentWorld | None:
    """The world of the ancestor that has joined under our variables, if one has."""
    place, *numbers = os.environ.get(_VARIABLE, "").split(" ")
    if place and place == digest_place(os.environ):
        with suppress(ValueError, TypeError, IndexError):
            if int(numbers[0]) != os.getpid():
                return ParentWorld(*map(int, numbers[1:]))
    return None


def launched_world(join: Callable[[], Group]) -> LaunchedWorld | None:
    """For a child of multiprocessing whose parent may yet join, the place that its launcher gave.

    Joining only to learn its rank would take that rank from its parent.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    if not (multiprocessing and (parent := multiprocessing.parent_process())):
        return None
    place, is_helper = digest_place(os.environ), multiprocessing.current_process().daemon
    if place and (is_helper or place == digest_place(first_environ_of(parent.pid))):
        return _launched_world(place, join)
    return None


@cache
def _launched_world(place: str, join: Callable[[], Group]) -> LaunchedWorld:
    return LaunchedWorld(discover_job(os.environ), join)
