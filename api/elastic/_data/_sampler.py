"""Gives each sample to one committed step of an epoch, whatever happens to the ranks.

An epoch's order depends only on the seed and the epoch. A step takes the next stretch of it, and
deals that out to the ranks. So the whole state is one position, the same on every rank.

A loader may read ahead as far as it likes: only `steps` moves the position.
"""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack
from functools import partial
from typing import Any

import kungfu
from kungfu._core import check_stamp
from kungfu.collective.arguments import check_count
from kungfu.elastic._data import _fingerprints
from kungfu.elastic._data._batches import without_sample
from kungfu.elastic._data._order import EpochPlan, Order, epoch_order
from kungfu.elastic._data._source import DataSource, OpenStep, Steps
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

    With `micro_batch`, a step is an iterator of batches of at most that many samples. `indices`
    and `weight` are then the present batch's, and `is_last` says whether it ends the step.
    """

    def __init__(
        self,
        data: Sized | int,
        *,
        global_batch: int | None = None,
        local_batch: int | None = None,
        micro_batch: int | None = None,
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
        self._micro_batch = None if micro_batch is None else check_count(micro_batch, "micro_batch")
        if not isinstance(data, Sized):
            data = range(check_count(data, "data, if it has no length,", 0))
        self._data, self._length = data, len(data)  # the length is the present epoch's
        self._drop_last = bool(drop_last)
        self.position = 0
        self.indices: list[int] = []
        self.is_last = True
        self._cached_order: tuple[object, Order] | None = None
        self._loader_plan: EpochPlan | None = None  # that a loader is reading
        self._has_stepped = self._was_iterated = False
        self._is_resuming = False  # from a membership's start to its first step
        self._lengths_seen: tuple[int, int] | None = None  # ours, and that of a loader's data
        self._weighting_check: WeightingCheck | None = None  # of the present step
        # For each kind of step whose weighting this membership has checked: whether it is uneven.
        self._checked_kinds: set[bool] = set()

    @property
    def weight(self) -> float:
        if self._step is not None and self._step.is_outside_micro_batch:
            raise ValueError(
                "sampler.weight is that of the present micro-batch, and there is none. Read it "
                "inside the loop over the step's micro-batches, and do not read those ahead."
            )
        return super().weight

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
        """Yields each batch's indices for a loader. `steps` removes an empty one's placeholder."""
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An earlier release may have pickled it.
        vars(self).update({"_micro_batch": None, "is_last": True, "_checked_kinds": set()} | state)
        vars(self).pop("_is_weighting_checked", None)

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
        place, order = (kungfu.rank(), kungfu.size()), self._cached_order[1]
        return EpochPlan(self._seed, self.epoch, starts, *place, self._micro_batch, order)

    def _shares_for_loader(self, plan: EpochPlan) -> Iterator[list[int]]:
        for start in plan.starts:
            self._was_iterated = True
            yield from plan.for_loader(start)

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
            self._checked_kinds.clear()
        options = {
            "length": self._length,
            "data's checksum": _fingerprints.of_samples(self._data) if plan.starts else None,
            "batch": f"{'global' if self._is_global else 'local'}_batch={self._batch}",
            "micro_batch": self._micro_batch,
            "drop_last": self._drop_last,
        }
        self._check_ranks_agree(options, {"position": self.position})
        if not plan.starts:
            return True
        batches = None if loader is None else iter(loader)
        for start in plan.starts:
            self._check_length(self._length)
            parts, load = plan.parts(start), partial(self._load_batch, batches, plan, start)
            batch = (parts, load) if self._micro_batch else load(parts[0])
            self._total = plan.total(start)
            self._present(plan.share(start))
            self.position = end = start + self._total
            yield batch, partial(self._undo_step, plan.epoch, start, end)
            present = self._seed, self.epoch, self.position, kungfu.rank(), kungfu.size()
            if present != (plan.seed, plan.epoch, end, plan.rank, plan.size):
                return False
            if (check := self._weighting_check) is not None:
                self._weighting_check = None
                self._checked_kinds.add(check.is_uneven)
                check.finish(self._was_read)
        if batches is not None and next(batches, _END) is not _END:
            raise ValueError(f"The loader yields more batches than the Sampler gave it. {_USAGE}")
        return True

    def _load_batch(
        self, batches: Iterator[Any] | None, plan: EpochPlan, start: int, indices: list[int]
    ) -> Any:
        if batches is None:
            return indices
        batch = next(batches, _END)
        if batch is _END or (start == plan.starts[0] and self._loader_plan != plan):
            raise ValueError(
                "The loader does not yield one batch for each of the Sampler's. One that "
                f"can be read only once must be made anew for each loop. {_USAGE}"
            )
        return batch if indices else without_sample(batch)

    def _present(self, indices: list[int]) -> None:
        self.indices = indices
        self._weight = len(indices) * kungfu.size() / self._total or ZERO_WEIGHT

    def _undo_step(self, epoch: int, start: int, end: int) -> None:
        if (self.epoch, self.position) == (epoch, end):
            self.position = start

    def _begin_step(self, step: OpenStep, batch: Any) -> Any:
        count = len(batch[0]) if self._micro_batch else 1
        is_uneven = self._total % (kungfu.size() * count) != 0
        is_due = (is_uneven or count > 1) and is_uneven not in self._checked_kinds
        self._weighting_check = WeightingCheck(is_uneven) if is_due else None
        if self._weighting_check is not None and not self._was_read:
            self._weighting_check.watch(step.context)
        self._begin_batch(step.context)
        if not self._micro_batch:
            return batch
        step.unread, step.is_outside_micro_batch = count, True
        return self._micro_batches(step, *batch)

    def _micro_batches(
        self, step: OpenStep, parts: list[list[int]], load: Callable[[list[int]], Any]
    ) -> Iterator[Any]:
        share = self.indices
        for indices in parts:
            if self._step is not step:
                raise ValueError("These micro-batches' step has ended. Read them inside its loop.")
            batch = load(indices)
            self._present(indices)
            step.unread -= 1
            self.is_last, step.is_outside_micro_batch = not step.unread, False
            # The step may end first, while the script still holds this generator.
            with step.context.enter_context(ExitStack()) as context:
                self._begin_batch(context)
                yield batch
        if self._step is step:
            self._present(share)
            step.is_outside_micro_batch = True

    def _begin_batch(self, context: ExitStack) -> None:
        if self._weighting_check is not None:
            self._weighting_check.begin_batch(len(self.indices))
        if not self.indices and "torch" in sys.modules:
            from kungfu.elastic._data._empty_batches import allowing_empty_batches

            context.enter_context(allowing_empty_batches())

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


def plan_of(sampler: Sampler) -> EpochPlan:
    """What is left of the epoch, for a front end that runs the loop itself."""
    if sampler._micro_batch:
        raise ValueError(
            "fit makes one pass for each step, so its Sampler cannot have a micro_batch. Leave "
            "that out, or write the loop over sampler.steps()."
        )
    return sampler._plan()


# For that front end too. Each `next` on the steps moves the sampler on by one.
unchecked_steps = Sampler._steps
