"""Gives each sample to one committed step of an epoch, whatever happens to the ranks.

An epoch's order depends only on the seed and the epoch. A step takes the next stretch of it, and
deals that out to the ranks. So the whole state is one position, the same on every rank.

A loader may read ahead as far as it likes: only `steps` moves the position.
"""

import sys
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import kungfu
from kungfu._core import check_stamp
from kungfu.collective.arguments import check_count
from kungfu.elastic.data._batches import check_loader, emptied
from kungfu.elastic.data._fingerprints import fingerprint_samples
from kungfu.elastic.data._order import Order, epoch_order
from kungfu.elastic.data._source import Feed, Steps
from kungfu.elastic.data._weighting import NO_WEIGHT, WeightingCheck

_END: Any = object()
_USAGE = (
    "Loop over sampler.steps(loader), where loader is as DataLoader(data, batch_sampler=sampler)."
)


class _Plan(NamedTuple):
    """What is left of an epoch, for one rank of one membership."""

    seed: int
    epoch: int
    starts: range  # of the steps, in the epoch's order
    rank: int
    size: int


class Sampler(Feed):
    """Pass `global_batch` to fix the samples of a step, or `local_batch` to fix each rank's.

    During a step, `indices` are this rank's samples and `total` counts those of all ranks. A loss
    that is a mean over this rank's samples must be multiplied by `weight`.
    """

    def __init__(
        self,
        data: Sized | int,
        *,
        global_batch: int | None = None,
        local_batch: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        super().__init__()
        if (global_batch is None) == (local_batch is None):
            raise ValueError("pass one of global_batch, for all ranks together, and local_batch")
        self._is_global = local_batch is None
        self._batch = (
            check_count(global_batch, "global_batch", 1)
            if self._is_global
            else check_count(local_batch, "local_batch", 1)
        )
        if not isinstance(data, Sized):
            data = range(check_count(data, "data, if it has no length,", 0))
        self._data, self._length = data, len(data)  # the length is the present epoch's
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._seed = check_count(seed, "seed", 0)
        self.position = 0
        self.indices: list[int] = []
        self._ordered: tuple[object, Order] | None = None
        self._lent: _Plan | None = None  # to a loader
        self._has_stepped = self._is_drawn_from = False
        self._is_resuming = False  # from a membership's start to its first step
        self._lengths_seen: tuple[int, int] | None = None  # ours, and that of a loader's data
        self._weighting_check: WeightingCheck | None = None  # of the present step
        self._is_weighting_checked = False  # in this membership

    def steps(self, loader: Iterable[Any] | None = None) -> Iterator[Any]:
        """The rest of the epoch: this rank's indices for each step, or `loader`'s batch of them.

        Every rank calls it. A step counts as done from when it is yielded, so commit at the end of
        the loop's body. When the loop ends, the next epoch begins.
        """
        return self._watched(self._steps(loader))

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of `epoch`, unless that is the present one."""
        epoch = check_count(epoch, "epoch", 0)
        if epoch < self.epoch and self.position and self._is_resuming:
            raise ValueError(
                f"Training goes on inside epoch {self.epoch}, so set_epoch({epoch}) would repeat "
                "epochs. A training function starts from its top after each change and restart: "
                "loop with `while sampler.epoch < epochs`."
            )
        if epoch != self.epoch:
            self.epoch, self.position = epoch, 0

    def __iter__(self) -> Iterator[list[int]]:
        """For loaders. A rank with no share of a step gets a stand-in, which `steps` removes."""
        self._lent = plan = self._plan()
        return self._lend(plan, self._order(plan))

    def __len__(self) -> int:
        """The steps that are left in this epoch, at the present size."""
        return len(self._plan().starts)

    def state_dict(self) -> dict[str, Any]:
        self._is_saved = True
        order = {"length": self._length, "shuffle": self._shuffle, "seed": self._seed}
        place = {"epoch": self.epoch, "position": self.position}
        return {"kind": "Sampler", "version": 1, **order, **place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_stamp(state, "Sampler")
        # Other data may get its length later, from the State or the script. `steps` checks that.
        if isinstance(self._data, range) and 0 < state["position"] < state["length"]:
            self._check_length(state["length"])
        self._length, self._shuffle, self._seed = state["length"], state["shuffle"], state["seed"]
        self.epoch, self.position = state["epoch"], state["position"]

    def _on_new_membership(self) -> None:
        super()._on_new_membership()
        self._is_drawn_from, self._is_resuming = False, True

    def _on_commit(self) -> None:
        if self._is_drawn_from and not self._has_stepped:
            raise ValueError(f"The Sampler cannot tell which batches were trained on. {_USAGE}")

    def _restart_epoch(self) -> None:
        self.position = 0

    def _plan(self) -> _Plan:
        if not self.position:
            self._length = len(self._data)
        rank, size = kungfu.rank(), kungfu.size()
        stride = self._batch if self._is_global else self._batch * size
        stop = self._length - (stride - 1 if self._drop_last else 0)
        starts = range(self.position, stop if rank >= 0 else 0, stride)
        return _Plan(self._seed, self.epoch, starts, rank, size)

    def _order(self, plan: _Plan) -> Order:
        """Kept, because shuffling again would lengthen the pause of a resize."""
        key = self._length, self._shuffle, plan.seed, plan.epoch
        if self._ordered is None or self._ordered[0] != key:
            self._ordered = key, epoch_order(*key)
        return self._ordered[1]

    def _lend(self, plan: _Plan, order: Order) -> Iterator[list[int]]:
        for start in plan.starts:
            self._is_drawn_from = True
            yield _share(plan, order, start) or [int(order[start])]

    def _steps(self, loader: Iterable[Any] | None = None) -> Steps:
        check_loader(loader, self, _USAGE)
        self._has_stepped, self._is_resuming = True, False
        while not (yield from self._follow(self._plan(), loader)):
            pass
        self.set_epoch(self.epoch + 1)

    def _follow(self, plan: _Plan, loader: Iterable[Any] | None) -> Generator[Any, None, bool]:
        """False if the plan stopped being right: the job was resized, or the sampler moved."""
        if plan.starts:
            # First, so that a newcomer with other data fails alone.
            self._check_length(self._length)
            self._check_loader_length(loader)
        if self._is_in_new_world():
            self._is_weighting_checked = False
        self._agree(self._facts(plan))
        if not plan.starts:
            return True
        order, batches = self._order(plan), None if loader is None else iter(loader)
        for start in plan.starts:
            self._check_length(self._length)
            batch = indices = _share(plan, order, start)
            if batches is not None:
                batch = next(batches, _END)
                if batch is _END or (start == plan.starts[0] and self._lent != plan):
                    raise ValueError(
                        "The loader does not yield one batch for each of the Sampler's. One that "
                        f"can be read only once must be made anew for each loop. {_USAGE}"
                    )
                batch = batch if indices else emptied(batch)
            self.position = end = min(start + plan.starts.step, self._length)
            self.indices, self._total = indices, end - start
            self._weight = len(indices) * plan.size / self._total or NO_WEIGHT
            yield batch, partial(self._give_back, plan.epoch, start, end)
            present = self._seed, self.epoch, self.position, kungfu.rank(), kungfu.size()
            if present != (plan.seed, plan.epoch, end, plan.rank, plan.size):
                return False
            if (check := self._weighting_check) is not None:
                self._weighting_check, self._is_weighting_checked = None, True
                check.finish(len(indices), self._was_read)
        if batches is not None and next(batches, _END) is not _END:
            raise ValueError(f"The loader yields more batches than the Sampler gave it. {_USAGE}")
        return True

    def _give_back(self, epoch: int, start: int, end: int) -> None:
        if (self.epoch, self.position) == (epoch, end):
            self.position = start

    def _begin_step(self, context: ExitStack) -> None:
        if not self.indices and "torch" in sys.modules:
            from kungfu.elastic.data._empty_batches import allowing_no_rows

            context.enter_context(allowing_no_rows())
        is_due = self._total % kungfu.size() and not self._is_weighting_checked
        self._weighting_check = WeightingCheck(context, not self._was_read) if is_due else None

    def _facts(self, plan: _Plan) -> dict[str, Any]:
        return {
            "length": self._length,
            "data's checksum": fingerprint_samples(self._data) if plan.starts else None,
            "batch": f"{'global' if self._is_global else 'local'}_batch={self._batch}",
            "drop_last": self._drop_last,
            "shuffle": self._shuffle,
            "seed": self._seed if self._shuffle else None,
            "epoch": self.epoch if self._shuffle else None,
            "position": self.position,
        }

    def _check_length(self, length: int) -> None:
        if len(self._data) != length:
            raise ValueError(
                f"The Sampler is in an epoch of {length} samples, but its data has "
                f"{len(self._data)}. Change the data only between epochs, and alike on every "
                "rank. A new worker, or a job that resumes, needs the data of that epoch."
            )

    def _check_loader_length(self, loader: Any) -> None:
        if not isinstance(dataset := getattr(loader, "dataset", None), Sized):
            return
        ours, theirs = self._lengths_seen or (None, None)
        if ours == self._length and len(dataset) not in (ours, theirs):
            raise ValueError(
                f"The loader's data has changed from {theirs} samples to {len(dataset)}, but the "
                f"Sampler's still has {ours}. Give the Sampler the data set itself, not its "
                "length, and change that in place."
            )
        self._lengths_seen = self._length, len(dataset)


def _share(plan: _Plan, order: Order, start: int) -> list[int]:
    share = order[start + plan.rank : start + plan.starts.step : plan.size]
    return list(share) if isinstance(share, range) else share.tolist()
