"""Gives each sample to one committed step of an epoch, whatever happens to the ranks.

An epoch's order depends only on the seed and the epoch. A step takes the next stretch of it, and
deals that out to the ranks. So the whole state is one position, the same on every rank.

A loader may read ahead as far as it likes: only `steps` moves the position.
"""

import sys
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack
from functools import partial
from typing import Any

import kungfu
from kungfu._core import check_stamp
from kungfu.collective.arguments import check_count
from kungfu.elastic._data import _fingerprints
from kungfu.elastic._data._batches import without_sample
from kungfu.elastic._data._order import EpochPlan, Order, epoch_order
from kungfu.elastic._data._source import DataSource, Steps
from kungfu.elastic._data._weighting import ZERO_WEIGHT, WeightingCheck

_END: Any = object()
_USAGE = (
    "Loop over sampler.steps(loader), where loader is as DataLoader(data, batch_sampler=sampler)."
)


class Sampler(DataSource):
    """Deals out a data set's samples to the ranks, each once an epoch, at any size of the job.

    Pass `global_batch` to fix the samples of a step, or `local_batch` to fix each rank's. During a
    step, `indices` are this rank's samples and `total` counts those of all ranks. A loss that is a
    mean over this rank's samples must be multiplied by `weight`.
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
        super().__init__(shuffle, seed)
        if (global_batch is None) == (local_batch is None):
            raise ValueError("pass one of global_batch, for all ranks together, and local_batch")
        self._is_global = local_batch is None
        name = "global_batch" if self._is_global else "local_batch"
        self._batch = check_count(global_batch if self._is_global else local_batch, name)
        if not isinstance(data, Sized):
            data = range(check_count(data, "data, if it has no length,", 0))
        self._data, self._length = data, len(data)  # the length is the present epoch's
        self._drop_last = bool(drop_last)
        self.position = 0
        self.indices: list[int] = []
        self._cached_order: tuple[object, Order] | None = None
        self._loader_plan: EpochPlan | None = None  # that a loader is reading
        self._has_stepped = self._was_iterated = False
        self._is_resuming = False  # from a membership's start to its first step
        self._lengths_seen: tuple[int, int] | None = None  # ours, and that of a loader's data
        self._weighting_check: WeightingCheck | None = None  # of the present step
        self._is_weighting_checked = False  # in this membership

    def steps(self, loader: Iterable[Any] | None = None) -> Iterator[Any]:
        """Yields this rank's indices for each step left in the epoch, or `loader`'s batch of them.

        Every rank calls it. A step counts as done from when it is yielded, so commit at the end of
        the loop's body. When the loop ends, the next epoch begins.
        """
        return self._checked_steps(self._steps(loader))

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
        """Yields the indices for a loader. `steps` removes the placeholder in an empty share."""
        self._loader_plan = plan = self._plan()
        return self._shares_for_loader(plan)

    def __len__(self) -> int:
        """The steps that are left in this epoch, at the present size."""
        return len(self._starts())

    def state_dict(self) -> dict[str, Any]:
        return self._save("Sampler", length=self._length, position=self.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_stamp(state, "Sampler")
        # Other data may get its length later, from the State or the script. `steps` checks that.
        if isinstance(self._data, range) and 0 < state["position"] < state["length"]:
            self._check_length(state["length"])
        self._load(state)
        self._length, self.position = state["length"], state["position"]

    def __getstate__(self) -> dict[str, Any]:
        # A checkpoint should name no class of ours but this one, since they may move.
        return super().__getstate__() | {"_loader_plan": None, "_weighting_check": None}

    def _on_new_membership(self) -> None:
        super()._on_new_membership()
        self._was_iterated, self._is_resuming = False, True

    def _on_commit(self) -> None:
        if self._was_iterated and not self._has_stepped:
            raise ValueError(f"The Sampler cannot tell which batches were trained on. {_USAGE}")

    def _restart_epoch(self) -> None:
        self.position = 0

    def _starts(self) -> range:
        """The position at which each step begins that is left in the epoch."""
        if not self.position:
            self._length = len(self._data)
        stride = self._batch if self._is_global else self._batch * kungfu.size()
        stop = self._length - (stride - 1 if self._drop_last else 0)
        return range(self.position, stop if kungfu.rank() >= 0 else 0, stride)

    def _plan(self) -> EpochPlan:
        starts, key = self._starts(), (self._length, self._shuffle, self._seed, self.epoch)
        # Shuffling again would lengthen the pause of a resize.
        if self._cached_order is None or self._cached_order[0] != key:
            self._cached_order = key, epoch_order(*key)
        order = self._cached_order[1]
        return EpochPlan(self._seed, self.epoch, starts, kungfu.rank(), kungfu.size(), order)

    def _shares_for_loader(self, plan: EpochPlan) -> Iterator[list[int]]:
        for start in plan.starts:
            self._was_iterated = True
            yield plan.share_for_loader(start)

    def _steps(self, loader: Iterable[Any] | None = None) -> Steps:
        if getattr(loader, "sampler", None) is self and getattr(loader, "batch_size", None):
            raise ValueError(f"The Sampler makes whole batches, so it is no `sampler=`. {_USAGE}")
        if not getattr(loader, "in_order", True):
            raise ValueError("A loader must keep the Sampler's order. Leave in_order=True.")
        self._has_stepped, self._is_resuming = True, False
        while not (yield from self._steps_of(self._plan(), loader)):
            pass
        self.set_epoch(self.epoch + 1)

    def _steps_of(
        self, plan: EpochPlan, loader: Iterable[Any] | None
    ) -> Generator[Any, None, bool]:
        """Yields the plan's steps. Returns False early if the job resizes or the sampler moves."""
        if plan.starts:
            # First, so that a newcomer with other data fails alone.
            self._check_length(self._length)
            self._check_loader_length(loader)
        if self._is_in_new_world():
            self._is_weighting_checked = False
        options = {
            "length": self._length,
            "data's checksum": _fingerprints.of_samples(self._data) if plan.starts else None,
            "batch": f"{'global' if self._is_global else 'local'}_batch={self._batch}",
            "drop_last": self._drop_last,
        }
        self._check_ranks_agree(options, {"position": self.position})
        if not plan.starts:
            return True
        batches = None if loader is None else iter(loader)
        for start in plan.starts:
            self._check_length(self._length)
            batch = indices = plan.share(start)
            if batches is not None:
                batch = next(batches, _END)
                if batch is _END or (start == plan.starts[0] and self._loader_plan != plan):
                    raise ValueError(
                        "The loader does not yield one batch for each of the Sampler's. One that "
                        f"can be read only once must be made anew for each loop. {_USAGE}"
                    )
                batch = batch if indices else without_sample(batch)
            self.indices, self._total = indices, plan.total(start)
            self._weight = plan.weight(start) or ZERO_WEIGHT
            self.position = end = start + self._total
            yield batch, partial(self._undo_step, plan.epoch, start, end)
            present = self._seed, self.epoch, self.position, kungfu.rank(), kungfu.size()
            if present != (plan.seed, plan.epoch, end, plan.rank, plan.size):
                return False
            if (check := self._weighting_check) is not None:
                self._weighting_check, self._is_weighting_checked = None, True
                check.finish(len(indices), self._was_read)
        if batches is not None and next(batches, _END) is not _END:
            raise ValueError(f"The loader yields more batches than the Sampler gave it. {_USAGE}")
        return True

    def _undo_step(self, epoch: int, start: int, end: int) -> None:
        if (self.epoch, self.position) == (epoch, end):
            self.position = start

    def _begin_step(self, context: ExitStack) -> None:
        if not self.indices and "torch" in sys.modules:
            from kungfu.elastic._data._empty_batches import allowing_empty_batches

            context.enter_context(allowing_empty_batches())
        is_due = self._total % kungfu.size() and not self._is_weighting_checked
        self._weighting_check = WeightingCheck(context, not self._was_read) if is_due else None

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


# For a front end that runs the loop itself. Each `next` on the steps moves the sampler on by one.
plan_of, unchecked_steps = Sampler._plan, Sampler._steps
