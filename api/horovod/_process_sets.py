"""Horovod's process sets, each of which is a `kungfu.Group`."""

import operator
from collections.abc import Iterable
from itertools import count
from typing import Any

import kungfu
from kungfu import Group
from kungfu._core import session_of


class ProcessSet:
    """Some of the job's ranks. Register it with `init` or `add_process_set`, on every rank."""

    mpi_comm = None

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise ValueError(
                f"a ProcessSet takes a list of ranks, not {ranks_or_comm!r}. "
                "MPI communicators are not supported."
            ) from None
        self.process_set_id: int | None = None
        self._group: Group | None = None

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This process's place in the set."""
        if self.process_set_id is None:
            return None
        return rank_within(self, kungfu.rank(), "this process")

    def included(self) -> bool:
        return kungfu.rank() in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm=None)"
        )


class _GlobalProcessSet(ProcessSet):
    def __init__(self) -> None:
        self.process_set_id, self._group = 0, None

    @property
    def ranks(self) -> list[int]:  # type: ignore[override]
        return list(range(kungfu.size()))


global_process_set: ProcessSet = _GlobalProcessSet()
registered: dict[int, ProcessSet] = {}


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a process set. Every rank calls this, with the same ranks."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if any(process_set.ranks == old.ranks for old in (global_process_set, *registered.values())):
        raise ValueError(f"a process set of ranks {process_set.ranks} exists already")
    process_set._group = kungfu.new_group(process_set.ranks)
    process_set.process_set_id = number = next(n for n in count(1) if n not in registered)
    registered[number] = process_set
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Closes a process set. Returns False for the global one, and for one not registered."""
    if not process_set.process_set_id or process_set._group is None:
        return False
    process_set._group.close()
    _unregister(process_set.process_set_id)
    return True


def forget_process_sets_from_before(world: Group) -> None:
    """Drops the sets whose groups ended with an earlier membership. The script adds them again."""
    for number, process_set in list(registered.items()):
        if process_set._group is None or session_of(process_set._group) is not session_of(world):
            _unregister(number)


def _unregister(number: int) -> None:
    process_set = registered.pop(number)
    process_set.process_set_id = process_set._group = None


def group_of(process_set: Any) -> Group | None:
    """The set's group, or None for all ranks."""
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be an hvd.ProcessSet, not {process_set!r}")
    if process_set.process_set_id is None:
        raise ValueError(
            f"{process_set} is not registered. Call hvd.add_process_set on every rank."
        )
    return process_set._group


def rank_within(process_set: ProcessSet, rank: int, what: str) -> int:
    """Turns a rank in the whole job, by which Horovod names a root, into a rank in the set."""
    if rank not in process_set.ranks:
        raise ValueError(f"{what} is rank {rank!r}, which is not in {process_set}")
    return process_set.ranks.index(rank)
