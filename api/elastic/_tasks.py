"""Hands out shards of uneven length, so that each item is in one committed step of an epoch.

Every rank keeps the whole queue, and changes it only by what all have heard in one all-gather. So
no rank is its master, and any snapshot holds how far every shard has been read.
"""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any
from zlib import crc32

import numpy as np

from kungfu import _state
from kungfu.elastic._checks import check_format, check_integer
from kungfu.elastic._order import epoch_order

_END = object()


class TaskQueue:
    """Each rank reads one of `tasks`, such as files, and takes the next when that runs out.

    During a step, `task` is this rank's and `total` counts the ranks that have an item. A loss
    must be multiplied by `weight`, which is 0 on a rank that has none.
    """

    def __init__(self, tasks: Iterable[Any], *, shuffle: bool = False, seed: int = 0) -> None:
        if isinstance(tasks, str | bytes | set | frozenset):
            raise TypeError(
                "tasks must be a list that is in the same order on every rank, not a "
                f"{type(tasks).__name__}"
            )
        self._tasks = list(tasks)
        self._shuffle, self._seed = bool(shuffle), check_integer(seed, "seed", 0)
        self._fingerprint = crc32(repr(list(map(_name, self._tasks))).encode())
        self.epoch = 0
        self.task: Any = None
        self.total, self.weight = 0, 0.0
        self._next = 0  # the first place in the epoch's order that has never been handed out
        self._open: dict[int, int] = {}  # for each unfinished place before it, the items done

    def steps(self, read: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
        """The rest of the epoch: an item of `read(task)` for each step, or None on an idle rank.

        `read` must give the same items on any rank. Every rank makes the same number of steps.
        Commit at the end of the loop's body. When the loop ends, the next epoch begins.
        """
        if not callable(read):
            raise TypeError(f"read must be a function from a task to its items, not {read!r}")
        while not (yield from self._follow(read)):
            pass
        self.epoch, self._next, self._open = self.epoch + 1, 0, {}

    def state_dict(self) -> dict[str, Any]:
        order = {"tasks": self._fingerprint, "shuffle": self._shuffle, "seed": self._seed}
        place = {"epoch": self.epoch, "next": self._next, "open": dict(self._open)}
        return {"kind": "TaskQueue", "version": 1, **order, **place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_format(state, "TaskQueue")
        if state["tasks"] != self._fingerprint:
            raise ValueError(
                "the TaskQueue was saved with other tasks, or with these in another order. Pass "
                "the same list on every rank, and when resuming: sort what glob() returns."
            )
        self._shuffle, self._seed = state["shuffle"], state["seed"]
        self.epoch, self._next, self._open = state["epoch"], state["next"], dict(state["open"])

    def _follow(self, read: Callable[[Any], Iterable[Any]]) -> Generator[Any, None, bool]:
        """False if the job was resized or the queue was loaded. Open tasks are then requeued."""
        world, opened = _state.join(), self._open
        order = epoch_order(len(self._tasks), self._shuffle, self._seed, self.epoch)
        rank, requeued = world.rank(), sorted(opened, reverse=True)
        held: list[int | None] = [None] * world.size()
        items: Iterator[Any] | None = None
        while world is _state.join() and opened is self._open:
            item = _END
            while True:
                for other, place in enumerate(held):
                    if place is None:
                        held[other] = requeued.pop() if requeued else self._take_next()
                if item is _END and (place := held[rank]) is not None:
                    self.task = self._tasks[order[place]]
                    if items is None:
                        items = _items_from(read(self.task), opened[place], self.task)
                    if (item := next(items, _END)) is _END:
                        items = None
                have_items = world.all_gather(np.array(item is not _END, np.uint8)).tolist()
                for other, place in enumerate(held):
                    if place is not None and not have_items[other]:
                        held[other] = None
                        del opened[place]
                if all(have_items) or not (requeued or self._next < len(order)):
                    break
            self.total = sum(have_items)
            if item is _END:
                self.task = None
            self.weight = 0.0 if item is _END else len(held) / self.total
            if not self.total:
                return True
            for place in held:
                if place is not None:
                    opened[place] += 1
            yield None if item is _END else item
        return False

    def _take_next(self) -> int | None:
        if self._next == len(self._tasks):
            return None
        self._open[self._next] = 0
        self._next += 1
        return self._next - 1


def _name(task: Any) -> Any:
    """What is surely the same on all hosts, which may keep their files in different folders."""
    if isinstance(task, str | os.PathLike):
        return os.fsdecode(task).rpartition("/")[2]
    if isinstance(task, tuple | list):
        return list(map(_name, task))
    return int(task) if isinstance(task, int | np.integer) else None


def _items_from(items: Iterable[Any], done: int, task: Any) -> Iterator[Any]:
    if isinstance(items, Sequence | np.ndarray):
        is_short = len(items) < done
        rest: Iterator[Any] = (items[index] for index in range(done, len(items)))
    else:
        rest = iter(items)
        is_short = done > 0 and next(islice(rest, done - 1, None), _END) is _END
    if is_short:
        raise ValueError(
            f"{done} items of the task {task!r} have been done, but it now has fewer. read() must "
            "give the same items each time, on any rank."
        )
    return rest
