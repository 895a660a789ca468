"""The one small all-reduce with which ranks settle what a step has to reduce.

Every field is summed over the ranks, so a vote of zeros is that of a rank that has joined.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kungfu import MismatchError
from kungfu.torch._calls._tracker import Ledger
from kungfu.torch._checks._checksum import all_equal

_LISTS = 6  # The last fields of a vote.
_SAME_CALLS = (
    "Every rank must create the same optimizers over the same parameters, and call their step() "
    "and synchronize() in the same order. If ranks have unequal numbers of batches, call join()."
)


class Vote(NamedTuple):
    voters: float
    stepping: float  # the others are only synchronizing
    unreduced: float
    changed: float  # the optimizer's parameters are not those that the buckets were made for
    losses: float
    loss: float
    layout: float
    layout_squared: float
    edited: float  # a gradient, after reading it
    shifted: float
    sample: Sequence[float]  # for the drift check
    # For each parameter.
    dense: list[float]
    sparse: list[float]
    sparse_dimensions: list[float]
    # For each bucket.
    launched: list[float]
    stale: list[float]

    def pack(self) -> Any:
        parts: tuple[Any, ...] = self[-_LISTS:]
        numbers = [*self[:-_LISTS], *(number for part in parts for number in part)]
        return torch.from_numpy(np.array(numbers, np.float64))


def hold(ledger: Ledger, label: str, own: Vote) -> Vote:
    # Unnamed, so that a rank that has gone on to another call causes an error and not a wait.
    numbers = own.pack()
    try:
        ledger.run("all_reduce", numbers, out=numbers, purpose=label)
    except MismatchError as error:
        raise MismatchError(f"Ranks are out of step in {label}. {_SAME_CALLS}\n{error}") from None
    rest = numbers.tolist()
    fields, start = rest[: len(own) - _LISTS], len(own) - _LISTS
    parts: tuple[Any, ...] = own[-_LISTS:]
    for part in parts:
        fields.append(rest[start : start + len(part)])
        start += len(part)
    tally = Vote(*fields)
    if not all_equal(tally.voters, tally.layout, tally.layout_squared):
        raise MismatchError(
            f"Ranks disagree about {label}: its options, or the names, order, shapes, dtypes or "
            f"memory formats of its parameters. {_SAME_CALLS}"
        )
    if 0 < tally.stepping < tally.voters:
        raise MismatchError(
            f"In {label}, {tally.stepping:.0f} of {tally.voters:.0f} ranks called step() while the "
            "others called synchronize() or skipped a step. Call optimizer.synchronize() on every "
            "rank before deciding from the gradients whether to step."
        )
    return tally
