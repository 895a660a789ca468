"""The one small all-reduce with which ranks agree on what a step has to reduce.

Every field is summed over the ranks, so a report of zeros is that of a rank that has joined.
"""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from kungfu import MismatchError
from kungfu.torch._calls._tracker import CallTracker
from kungfu.torch._checks._checksum import all_equal
from kungfu.torch._checks._drift import DriftSummary

_LISTS = 7  # A report begins with this many lists.
_SAME_CALLS = (
    "Every rank must create the same optimizers over the same parameters, and call their step() "
    "and synchronize() in the same order. If ranks have unequal numbers of batches, call join()."
)


class StepReport(NamedTuple):
    """What one rank has done since the last reduction, or the sum of that over the ranks."""

    # For each parameter: whether it has such a gradient.
    dense: list[float]
    sparse: list[float]
    sparse_dimensions: list[float]
    # For each bucket: whether it was sent during backward, and whether it has changed since.
    launched: list[float]
    stale: list[float]
    drift: Sequence[float] = DriftSummary()
    layout: Sequence[float] = (0, 0)  # the fingerprint of the options and the parameters' forms
    ranks: float = 0
    stepping: float = 0  # the others are only synchronizing
    unreduced: float = 0
    changed: float = 0  # the optimizer's parameters are not those that the buckets were made for
    losses: float = 0
    loss: float = 0
    edited: float = 0  # a gradient, after reading it
    shifted: float = 0  # a gradient, by adding to it

    def pack(self) -> Any:
        parts: tuple[Any, ...] = self[:_LISTS]
        numbers = [*chain.from_iterable(parts), *self[_LISTS:]]
        return torch.from_numpy(np.array(numbers, np.float64))


def sum_reports(tracker: CallTracker, label: str, own: StepReport) -> StepReport:
    """Sums the ranks' reports. Raises if they are not about the same step of the same optimizer."""
    # Unnamed, so that a rank that has gone on to another call causes an error and not a wait.
    packed = own.pack()
    try:
        tracker.run("all_reduce", packed, out=packed, purpose=label)
    except MismatchError as error:
        message = f"Ranks are out of step in {label}. {_SAME_CALLS}\n{error}"
        raise MismatchError(message, error.calls) from None
    numbers = iter(packed.tolist())
    parts: tuple[Any, ...] = own[:_LISTS]
    total = StepReport._make([*(list(islice(numbers, len(part))) for part in parts), *numbers])
    if not all_equal(total.ranks, *total.layout):
        raise MismatchError(
            f"Ranks disagree about {label}: its options, or the names, order, shapes, dtypes or "
            f"memory formats of its parameters. {_SAME_CALLS}"
        )
    if 0 < total.stepping < total.ranks:
        raise MismatchError(
            f"In {label}, {total.stepping:.0f} of {total.ranks:.0f} ranks called step() while the "
            "others called synchronize() or skipped a step. Call optimizer.synchronize() on every "
            "rank before deciding from the gradients whether to step."
        )
    return total
