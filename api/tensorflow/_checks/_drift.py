"""Compares the ranks' weights, which synchronous training must keep equal.

Unlike processors, and threads that add up a sparse gradient, round differently. So a difference of
that size is removed by taking rank 0's weights, and only a larger one is an error.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import ml_dtypes
import numpy as np

from kungfu import Group, MismatchError
from kungfu._core import leave_at_exit
from kungfu._frameworks._checksums import checksum
from kungfu.tensorflow._host_calls._any_backend import host_call
from kungfu.tensorflow._internals._keras import pass_counter
from kungfu.tensorflow._models import innermost, options_of
from kungfu.tensorflow._tensors import assign

_ADVICE = (
    "Start every rank from the same weights and optimizer state, with "
    "BroadcastGlobalVariablesCallback or broadcast_variables, and change them, and the learning "
    "rate, in the same way on every rank."
)

# Differences that a broadcast may yet remove, by the id of the first variable compared.
early_drift: dict[int, MismatchError] = {}


def are_same(group: Group, arrays: Sequence[Any]) -> bool:
    return group.consensus(str([checksum(np.asarray(x)) for x in arrays]))


def check_weights(
    group: Callable[[], Group],
    variables: Sequence[Any],
    optimizer: Any = None,
    *,
    adopt: bool = True,
    advice: str = _ADVICE,
    is_early: Callable[[], bool] = lambda: False,
) -> None:
    """Raises if the ranks' variables differ, and names any setting of `optimizer` that does too.

    With `adopt`, variables that differ only by rounding get rank 0's values.
    A difference that `is_early` is raised at exit, unless they are overwritten or compared again.
    """
    parts = [] if optimizer is None else getattr(optimizer, "optimizers", [optimizer])
    parts = [innermost(part) for part in parts]
    rates = [keras.ops.cast(part.learning_rate, "float32") for part in parts]
    names = ["the learning rate"] * len(parts) + [getattr(v, "path", v.name) for v in variables]
    key = id(next(iter(variables), None))

    def compare(*arrays: Any) -> list[Any]:
        members, counts, own = group(), arrays[: len(parts)], arrays[len(parts) :]
        kept = [x.copy() for x in own[len(parts) :]] if adopt else []
        early_drift.pop(key, None)
        if are_same(members, own[len(parts) :]):
            return kept
        first = [members.broadcast(x) for x in own]
        apart = [name for name, x, y in zip(names, own, first, strict=True) if _are_apart(x, y)]
        settings = [
            {"learning rate": f"{rate:g}", "number of steps": int(count), **options_of(part)}
            for part, rate, count in zip(parts, own, counts, strict=False)
        ]
        everyones = members.all_gather_object((apart[:1], settings))
        for rank, (found, theirs) in enumerate(everyones):
            if found:
                cause = _cause(everyones[0][1], theirs, rank) or f"{found[0]} differs"
                error = MismatchError(
                    f"The weights of rank {rank} have drifted from rank 0's: {cause}. {advice}"
                )
                if not is_early():
                    raise error
                if rank == members.rank():
                    early_drift[key] = error
                    leave_at_exit(_raise_early_drift)
        return first[len(parts) :] if adopt and not is_early() else kept

    inputs = [*map(pass_counter, parts), *rates, *variables]
    targets = variables if adopt else []
    assign(targets, host_call(compare, inputs, targets))


def _raise_early_drift(abort: bool) -> None:
    if early_drift and not abort:
        raise early_drift.popitem()[1]


def _are_apart(x: Any, y: Any) -> bool:
    if x.dtype.kind in "biu":
        return not np.array_equal(x, y)
    tolerance = float(ml_dtypes.finfo(x.dtype).eps) ** 0.5  # type: ignore[no-untyped-call]
    x, y = (np.nan_to_num(z + np.float64(0), nan=1e30, posinf=2e30, neginf=-2e30) for z in (x, y))
    return bool(np.linalg.norm(np.ravel(x - y)) > tolerance * np.linalg.norm(np.ravel(y)))


def _cause(first: list[dict[str, Any]], other: list[dict[str, Any]], rank: int) -> str:
    return "; ".join(
        f"the optimizer's {name} is {value} on rank 0 and {theirs.get(name)} on rank {rank}"
        for ours, theirs in zip(first, other, strict=False)
        for name, value in ours.items()
        if theirs.get(name) != value
    )
