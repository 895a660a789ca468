"""Hands out shards of uneven length, so that each item is in one committed step of an epoch.

Every rank keeps the whole queue, and changes it only by what all have heard in one all-gather. So
no rank is its master, and any snapshot holds how far every shard has been read.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from kungfu._core import check_stamp, join_world
from kungfu.elastic._data import _fingerprints
from kungfu.elastic._data._order import epoch_order
from kungfu.elastic._data._source import DataSource, Steps

_END = object()
_NO_ITEM = -1  # in place of an item's checksum


class TaskQueue(DataSource):
    """Each rank reads one of `tasks`, such as files, and takes the next when that runs out.

    During a step, `task` is this rank's and `total` counts the ranks that have an item. A loss
    must be multiplied by `weight`, which is 0 on a rank that has none.
    """

    def __init__(self, tasks: Iterable[Any], *, shuffle: bool = False, seed: int = 0) -> None:
        super().__init__(shuffle, seed)
        if isinstance(tasks, str | bytes | set | frozenset):
            raise TypeError(
                "tasks must be a list that is in the same order on every rank, not a "
                f"{type(tasks).__name__}"
            )
        self._source = tasks if isinstance(tasks, Sequence) else list(tasks)
        # The present epoch's, and those before them, to which a rollback may return.
        self._tasks = self._former_tasks = list(self._source)
        self._fingerprint = _fingerprints.of_tasks(self._tasks)
        self.task: Any = None
        self._next = 0  # the first place in the epoch's order that has never been handed out
        self._open: dict[int, int] = {}  # for each unfinished place before it, the items done
        self._checksums: dict[int, int] = {}  # of the last of those

    def steps(self, read: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
        """Yields an item of `read(task)` for each step left in the epoch, or None on an idle rank.

        `read` must give the same items on any rank. Every rank makes the same number of steps.
        Commit at the end of the loop's body. When the loop ends, the next epoch begins.
        """
        if not callable(read):
            raise TypeError(f"read must be a function from a task to its items, not {read!r}")
        return self._checked_steps(self._steps(read))

    def state_dict(self) -> dict[str, Any]:
        place = {"next": self._next, "open": dict(self._open), "checksums": dict(self._checksums)}
        return self._save("TaskQueue", tasks=self._fingerprint, **place)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_stamp(state, "TaskQueue")
        # Between epochs, the list is free to change.
        is_between_epochs = state["epoch"] and not state["next"]
        if state["tasks"] != self._fingerprint and not is_between_epochs:
            self._use(self._find_tasks(state["tasks"]))
        self._load(state)
        self._next, self._open = state["next"], dict(state["open"])
        self._checksums = dict(state.get("checksums", {}))

    def _find_tasks(self, fingerprint: int) -> list[Any]:
        for tasks in (self._tasks, self._former_tasks, list(self._source)):
            if fingerprint in (_fingerprints.of_tasks(tasks), _fingerprints.of_file_names(tasks)):
                return tasks
        raise ValueError(
            "the TaskQueue was saved with other tasks, or with these in another order. Pass "
            "the same list on every rank, and when resuming: sort what glob() returns."
        )

    def _use(self, tasks: list[Any]) -> None:
        if (fingerprint := _fingerprints.of_tasks(tasks)) != self._fingerprint:
            self._former_tasks = self._tasks
        self._tasks, self._fingerprint = tasks, fingerprint

    def _restart_epoch(self) -> None:
        self._next, self._open, self._checksums = 0, {}, {}

    def _steps(self, read: Callable[[Any], Iterable[Any]]) -> Steps:
        while not (yield from self._steps_in_world(read)):
            pass
        self.epoch += 1
        self._restart_epoch()

    def _steps_in_world(self, read: Callable[[Any], Iterable[Any]]) -> Generator[Any, None, bool]:
        """Yields steps. Returns False early if the job resizes or the queue is loaded."""
        if not self._next:
            self._use(list(self._source))
        tasks = {"number of tasks": len(self._tasks), "tasks' checksum": self._fingerprint}
        self._check_ranks_agree(tasks, {"place": (self._next, self._open)})
        world, opened, checksums = join_world(), self._open, self._checksums
        order = epoch_order(len(self._tasks), self._shuffle, self._seed, self.epoch)
        rank, requeued, length = world.rank(), sorted(opened, reverse=True), len(self._source)
        held: list[int | None] = [None] * world.size()  # the place of each rank's task
        items: Iterator[Any] | None = None
        while world is join_world() and opened is self._open:
            item, checksum = _END, _NO_ITEM
            # Hand out tasks until every rank has an item, or no task is left.
            while True:
                for other, place in enumerate(held):
                    if place is None:
                        held[other] = requeued.pop() if requeued else self._take_next()
                if item is _END and (place := held[rank]) is not None:
                    task = self.task = self._tasks[order[place]]
                    if items is None:
                        items = _items_from(read(task), opened[place], checksums.get(place), task)
                    if (item := next(items, _END)) is _END:
                        items = None
                    else:
                        checksum = _fingerprints.of_item(item)
                gathered = world.all_gather(np.array(checksum, np.int64)).tolist()
                for other, place in enumerate(held):
                    if place is not None and gathered[other] == _NO_ITEM:
                        held[other] = None
                        del opened[place]
                        checksums.pop(place, None)
                if _NO_ITEM not in gathered or not (requeued or self._next < len(order)):
                    break
            self._total = len(gathered) - gathered.count(_NO_ITEM)
            if item is _END:
                self.task = None
            self._weight = 0.0 if item is _END else len(held) / self._total
            if not self._total:
                return True
            self._check_length(length)
            undo = partial(self._undo_step, opened, dict(opened), dict(checksums))
            for place, checksum in zip(held, gathered, strict=True):
                if place is not None:
                    opened[place], checksums[place] = opened[place] + 1, checksum
            yield None if item is _END else item, undo
        return False

    def _undo_step(self, opened: object, done: dict[int, int], checksums: dict[int, int]) -> None:
        if opened is self._open:
            self._open, self._checksums = done, checksums

    def _check_length(self, length: int) -> None:
        if len(self._source) != length:
            raise ValueError(
                f"The TaskQueue is in an epoch of {length} tasks, but its list has "
                f"{len(self._source)}. Change it only between epochs, and alike on every rank."
            )

    def _take_next(self) -> int | None:
        if self._next == len(self._tasks):
            return None
        self._open[self._next] = 0
        self._next += 1
        return self._next - 1


def _items_from(items: Iterable[Any], done: int, checksum: int | None, task: Any) -> Iterator[Any]:
    """Skips the first `done` items, and checks that the last of them has `checksum`."""
    first = max(done - 1, 0)
    if isinstance(items, Sequence | np.ndarray):
        rest: Iterator[Any] = (items[index] for index in range(first, len(items)))
    else:
        rest = islice(items, first, None)
    if done:
        last = next(rest, _END)
        if last is _END or checksum not in (None, _fingerprints.of_item(last)):
            raise ValueError(
                f"{done} items of the task {task!r} have been done, but it now has "
                f"{'fewer' if last is _END else 'others'}. read() must give the same items each "
                "time, on any rank: seed its randomness from the task and the epoch."
            )
    return rest
