"""Finds what would make synchronous training silently wrong: drifting weights, early clipping.

Unlike processors, and threads that add up a sparse gradient, round differently. So a difference of
that size is removed by taking rank 0's weights, and only a larger one is an error.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import ml_dtypes
import numpy as np

from kungfu import Group, MismatchError
from kungfu._core import ObjectIdentity, calls_for, leave_at_exit
from kungfu._frameworks._checksums import checksum
from kungfu.tensorflow._host_calls._any_backend import branch, host_call
from kungfu.tensorflow._internals._keras import pass_counter
from kungfu.tensorflow._local_variables import may_differ
from kungfu.tensorflow._models import innermost, options_of
from kungfu.tensorflow._tensors import assign

# Horovod's scripts broadcast after the first batch, which may hold several steps.
_EARLY_STEPS, _CHECKS, _CHECK_EVERY = 7, (8, 16, 32, 64), 100

_CLIPPED = (
    "This rank's own gradients were clipped before the optimizer averaged them, which does not "
    "give the clipped mean. Pass the optimizer clipnorm, global_clipnorm or clipvalue, or take the "
    "gradients from hvd.DistributedGradientTape. To clip each rank's own on purpose, average them "
    "with group_all_reduce, and use a plain optimizer."
)
_ADVICE = (
    "Start every rank from the same weights and optimizer state, with "
    "BroadcastGlobalVariablesCallback or broadcast_variables, and change them, and the learning "
    "rate, in the same way on every rank."
)

# Differences that a broadcast may yet remove, by the id of the first variable compared.
early_drift: dict[int, MismatchError] = {}


def _are_same(group: Group, arrays: Sequence[Any]) -> bool:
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
    variables = [variable for variable in variables if not may_differ(variable)]
    parts = [] if optimizer is None else getattr(optimizer, "optimizers", [optimizer])
    parts = [innermost(part) for part in parts]
    rates = [keras.ops.cast(part.learning_rate, "float32") for part in parts]
    names = ["the learning rate"] * len(parts) + [getattr(v, "path", v.name) for v in variables]
    key = id(next(iter(variables), None))

    def compare(*arrays: Any) -> list[Any]:
        members, counts, own = group(), arrays[: len(parts)], arrays[len(parts) :]
        kept = [x.copy() for x in own[len(parts) :]] if adopt else []
        early_drift.pop(key, None)
        if _are_same(members, own[len(parts) :]):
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


class StepChecks:
    """Counts the steps of one optimizer or tape, and checks for drift and clipping when due.

    Flags travel with the gradients, so all ranks decide alike and a step makes no further call.
    """

    def __init__(self, kind: str, first_check: int = 1) -> None:
        self.identity = ObjectIdentity(kind)
        self.is_early = True  # Whether any rank may yet broadcast, as of the last step.
        self.tape: tuple[Callable[[], Group], list[Any]] | None = None  # its group and variables
        self.has_clipped_gradients = False
        self.has_unsent_passes = False  # under gradient accumulation
        self._steps, self._first_check = 0, first_check

    def expect_broadcast_after(self, steps: int) -> None:
        self._steps = 1 - steps

    def calls_in(self, group: Group) -> Group:
        return calls_for(group, self.identity.name(group))

    def flags(self) -> Any:
        """Counts a step, and gives the numbers to reduce with its gradients."""
        self._steps += 1
        is_early = self._steps <= _EARLY_STEPS
        is_due = self._steps in _CHECKS or not self._steps % _CHECK_EVERY
        is_due |= is_early and self._steps >= self._first_check
        return np.array([is_due, is_early, self.has_clipped_gradients], "float32")

    def read_flags(self, group: Group, combined: Any, own_gradients: Sequence[Any]) -> bool:
        """Takes the sum or mean of the ranks' `flags`. Gives whether to compare the weights."""
        is_due, self.is_early, has_clipped = combined
        if has_clipped and not _are_same(group, own_gradients):
            raise ValueError(_CLIPPED)
        return bool(is_due and group.size() > 1)

    def check_if(
        self, is_due: Any, group: Callable[[], Group], variables: Sequence[Any], optimizer: Any
    ) -> None:
        def check() -> list[Any]:
            adopt = keras.backend.backend() != "jax"  # which allows no assignment in a branch
            check_weights(group, variables, optimizer, adopt=adopt, is_early=lambda: self.is_early)
            return [is_due]

        branch(is_due, check, lambda: [is_due])
