"""Notices ranks whose weights or optimizer options are no longer the same.

Each step adds a few numbers to an all-reduce: fingerprints of the options, of how often the weights
were written, and of the next hundredth of every parameter. Everything is compared only at the first
step in a group, and when those disagree.
"""

import logging
import numbers
from ctypes import string_at
from typing import Any, NamedTuple
from zlib import crc32

import torch

from kungfu import MismatchError
from kungfu._frameworks._checksums import checksum
from kungfu._frameworks._torch_optimizers import parameters_of
from kungfu._frameworks._torch_private import version_of
from kungfu._frameworks._torch_tensors import is_dense
from kungfu.torch._calls._tracker import CallTracker
from kungfu.torch._checks._checksum import all_equal, deep_checksum, fingerprint

logger = logging.getLogger("kungfu")

_STEPS_TO_COVER = 100
_LEAST_ELEMENTS = 1024
# They choose an implementation, not a result.
_FREE_OPTIONS = {"foreach", "fused", "capturable", "differentiable"}
_ON_PURPOSE = "If ranks are meant to differ, set optimizer.check_replicas = False."


class DriftSummary(NamedTuple):
    """What a rank tells the others at each step. Every field is summed over the ranks."""

    ranks: float = 0
    unchecked: float = 0
    starting: float = 0  # ranks at their first step in this group
    value: float = 0  # a fingerprint of the options and weights
    value_squared: float = 0
    shufflers: float = 0  # ranks that have begun a shuffled epoch
    shuffling: float = 0  # a fingerprint of the sampler's seed and length
    shuffling_squared: float = 0


class DriftCheck:
    """Compares one optimizer's weights, options and state across the ranks."""

    def __init__(self, label: str, names: dict[Any, str], *, only_weights: bool = False) -> None:
        self.label, self._names, self._only_weights = label, names, only_weights
        self._places = {id(parameter): place for place, parameter in enumerate(names)}
        self._tracker: CallTracker | None = None  # of the group in which all was once the same
        self._step = self._writes = self._pause = 0  # A negative step is part of a pause.
        self.has_just_started = False
        self._purpose = f"the check of {label}"

    def ordered_parameters(self, optimizer: Any) -> list[Any]:
        """The parameters in the model's order, since a set may have given each rank another."""
        places = self._places
        return sorted(parameters_of(optimizer), key=lambda p: places.get(id(p), len(places)))

    def run(self, tracker: CallTracker, optimizer: Any) -> None:
        """Checks with an all-reduce of its own, for a step that has none to carry the summary."""
        own = torch.tensor(self.summarize(tracker, optimizer), dtype=torch.float64, device="cpu")
        total = tracker.run("all_reduce", own, purpose=self._purpose)
        self.check(tracker, optimizer, DriftSummary(*total.tolist()))

    def check_first_step(self, tracker: CallTracker | None, optimizer: Any) -> None:
        """Checks again after the first step, so that even a run of one step is covered."""
        is_due, self.has_just_started = self.has_just_started, False
        if is_due and tracker is not None and tracker is self._tracker:
            self.run(tracker, optimizer)

    def summarize(self, tracker: CallTracker, optimizer: Any) -> DriftSummary:
        shuffling, tracker.shuffling = tracker.shuffling, None
        if not optimizer.check_replicas or self._step < 0:
            return DriftSummary(1, unchecked=1)
        parameters = self.ordered_parameters(optimizer)
        writes = _count_writes(parameters) - self._writes
        facts = self._options(optimizer), writes, _checksum_of_windows(parameters, self._step)
        order = (1, *fingerprint(shuffling)) if shuffling else (0, 0, 0)
        return DriftSummary(1, 0, tracker is not self._tracker, *fingerprint(facts), *order)

    def check(self, tracker: CallTracker, optimizer: Any, total: DriftSummary) -> None:
        """Acts on the sum of the ranks' summaries. Raises on every rank, or on none."""
        if total.shufflers == total.ranks and not all_equal(*total[-3:]):
            raise MismatchError(
                "The ranks' ShardSamplers differ in their seed or in their data's length, so their "
                "shares overlap and miss samples.\nGive every rank the same data and seed."
            )
        self._step += 1
        is_same = all_equal(total.ranks, total.value, total.value_squared)
        if not total.unchecked and (total.starting or not is_same):
            self._step = 0
            self._compare(tracker, optimizer, is_start=bool(total.starting))
            self._tracker = tracker
            self.has_just_started |= bool(total.starting)
        self._writes = _count_writes(parameters_of(optimizer))

    def _options(self, optimizer: Any) -> list[tuple[str, float]]:
        if self._only_weights:
            return []
        keys = sorted({"lr", *optimizer.defaults} - _FREE_OPTIONS)
        return [
            (key, number)
            for group in optimizer.param_groups
            for key in keys
            for number in _numbers_in(group.get(key))
        ]

    def _compare(self, tracker: CallTracker, optimizer: Any, *, is_start: bool) -> None:
        """Compares everything, and names the first difference."""
        parameters, options = self.ordered_parameters(optimizer), self._options(optimizer)
        known = set(parameters)
        frozen = [p for p in self._names if is_start and not (p in known or p.requires_grad)]
        state = [optimizer.state.get(p) or None for p in parameters if not self._only_weights]
        own = [tracker.group.rank(), *map(deep_checksum, [frozen, state, *parameters])]
        row = torch.tensor([own + [n for _, n in options]], dtype=torch.float64, device="cpu")
        table = tracker.run("all_gather", row, concat=True, purpose=self._purpose)
        ranks, frozen_sums, state_sums, *columns = table.T.tolist()

        def unequal(column: list[float], tolerance: float = 0) -> tuple[int, int] | None:
            """Two ranks that differ in that column."""
            for rank, value in zip(ranks, column, strict=True):
                if abs(value - column[0]) > tolerance * abs(value):
                    return int(ranks[0]), int(rank)
            return None

        for (key, _), column in zip(options, columns[len(parameters) :], strict=True):
            if pair := unequal(column, 1e-6):
                what = "learning rates (lr)" if key == "lr" else f"values of {key}"
                first, other = (column[ranks.index(rank)] for rank in pair)
                raise MismatchError(
                    f"Ranks have different {what} in {self.label}, so their weights would drift "
                    f"apart: rank {pair[0]} has {first:g}, rank {pair[1]} has {other:g}.\nGive "
                    "every rank the same options. Step every rank's scheduler alike, on a metric "
                    f"that is averaged over the ranks, and pass it to join(). {_ON_PURPOSE}"
                )
        rounded = False
        for index, (parameter, column) in enumerate(zip(parameters, columns, strict=False)):
            if pair := unequal(column):
                if not (rounded := self._undo_rounding(tracker, parameter)):
                    name = self._names.get(parameter, f"parameter {index}")
                    raise self._different_weights(name, pair, is_start, bool(unequal(state_sums)))
        if pair := unequal(frozen_sums):
            raise self._different_weights("the frozen parameters", pair, True, False)
        if is_start and (pair := unequal(state_sums)):
            raise MismatchError(
                f"Ranks {pair[0]} and {pair[1]} start {self.label} with different optimizer state, "
                "such as momentum, so their weights would drift apart.\nCall "
                f"broadcast_optimizer_state(optimizer) after loading it. {_ON_PURPOSE}"
            )
        if rounded and not is_start:
            if not self._pause:
                logger.warning(
                    "Ranks round differently in %s, as unlike processors may. Their weights are "
                    "made equal again at least every %d steps.",
                    *(self.label, _STEPS_TO_COVER),
                )
            # It will happen again, and comparing at every step would be slow.
            self._step, self._pause = -self._pause, min(2 * self._pause + 1, _STEPS_TO_COVER - 1)

    def _undo_rounding(self, tracker: CallTracker, parameter: Any) -> bool:
        """Makes the parameter the same on all ranks, if they differ only in its last bits."""
        if not (is_dense(parameter) and parameter.is_floating_point()):
            return False
        least, most = (
            tracker.run("all_reduce", parameter.detach(), op=op, purpose=self._purpose)
            for op in ("min", "max")
        )
        if least.isnan().any():  # NaNs differ in their bits, and spread to the ranks that had none.
            has_nan = tracker.run("all_reduce", parameter.isnan(), op="min", purpose=self._purpose)
            if not torch.equal(has_nan, least.isnan()):
                return False
        error = torch.finfo(most.dtype).eps * (2 if most.itemsize < 4 else 64)
        if ((most - least) > error * least.nan_to_num(0, 0, 0).abs().max()).any():
            return False
        parameter.data.copy_(most)
        return True

    def _different_weights(
        self, name: str, ranks: tuple[int, int], is_start: bool, state_differs: bool
    ) -> MismatchError:
        where = f"ranks {ranks[0]} and {ranks[1]} differ in {name}"
        if is_start:
            return MismatchError(
                f"Ranks start {self.label} with different weights: {where}.\nSeed them alike, or "
                f"call broadcast_parameters(model) before the first step. A forward pass must not "
                f"change them, as an embedding with max_norm does. {_ON_PURPOSE}"
            )
        return MismatchError(
            f"The ranks' weights in {self.label} have drifted apart: {where}"
            f"{', and in their optimizer state' if state_differs else ''}.\nEvery rank must make "
            "the same changes to its weights, to its optimizer's state, and to gradients after "
            f"synchronize(), which must come before skip_synchronize(). {_ON_PURPOSE}"
        )


def _count_writes(parameters: list[Any]) -> int:
    return sum(map(version_of, [parameter for parameter in parameters if parameter.requires_grad]))


def _checksum_of_windows(parameters: list[Any], step: int) -> int:
    """The checksum of the part of each parameter that this step looks at."""
    result, others = 0, []
    for x in parameters:
        count = x.numel()
        width = max(-(-count // _STEPS_TO_COVER), _LEAST_ELEMENTS)
        start = step % (-(-count // width) or 1) * width
        if not (is_dense(x) and x.untyped_storage().nbytes()):
            continue
        if x.is_cpu and x.is_contiguous():  # By address, since slicing costs more than the sum.
            address, length = x.data_ptr() + start * x.itemsize, min(width, count - start)
            result = crc32(string_at(address, length * x.itemsize), result)
        else:  # In memory order, which for the usual formats needs no copy.
            flat = x.detach().permute(sorted(range(x.dim()), key=x.stride, reverse=True)).ravel()
            others.append(flat[start : start + width])
    return checksum(*others, start=result)


def _numbers_in(option: Any) -> list[float]:
    if isinstance(option, torch.Tensor):
        option = option.tolist()
    if isinstance(option, tuple | list):
        return [number for each in option for number in _numbers_in(each)]
    return [float(option)] if isinstance(option, numbers.Real) else []
