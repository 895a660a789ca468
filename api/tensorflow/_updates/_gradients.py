"""Averages or sums a list of gradients over the ranks, in one call from the training step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import KerasTensor, ops

from kungfu import Group, MismatchError
from kungfu._core import ErrorFeedback, join_world
from kungfu.tensorflow._checks import StepChecks
from kungfu.tensorflow._host_calls._any_backend import host_call
from kungfu.tensorflow._tensors import as_dense, dtype_of, is_sparse
from kungfu.tensorflow._updates._weighting import zero_nans_of_empty_share

Fill = Callable[[Any], Any]
_FLAG = KerasTensor((), "bool")


def _zeros_like(variable: Any) -> Any:
    return ops.zeros_like(ops.convert_to_tensor(variable))  # JAX takes no Keras variable.


class MissingGradients:
    """Sends `fill(variable)` for a gradient that is None. If no rank had one, it stays None."""

    def __init__(
        self, grads: Sequence[Any], variables: Sequence[Any], fill: Fill = _zeros_like
    ) -> None:
        self.filled = [fill(variables[i]) if x is None else x for i, x in enumerate(grads)]
        self.has_gradient = np.array([grad is not None for grad in grads], "float32")
        self._missing = {
            index: getattr(variables[index], "path", f"number {index}")
            for index, grad in enumerate(grads)
            if grad is None
        }
        self._is_traced = False

    def note(self, used: Any) -> None:
        """Takes the ranks' reduced `has_gradient`, on the host."""
        for index in [index for index in self._missing if used[index]]:
            if self._is_traced:
                raise MismatchError(
                    f"Another rank has a gradient for variable {self._missing[index]}, and this "
                    "rank's compiled step has none. Use the same variables on every rank."
                )
            del self._missing[index]

    def restore(self, grads: Sequence[Any]) -> list[Any]:
        # In eager code `note` has run by now. If it runs later, this answer is already compiled.
        self._is_traced = True
        return [None if index in self._missing else grad for index, grad in enumerate(grads)]


@dataclass(frozen=True)
class GradientReduction:
    """The options of a reduction. Calling it reduces one step's gradients."""

    op: str = "avg"  # or "sum"
    group: Callable[[], Group] = join_world
    compression: Any = None  # one of Horovod's compressors
    predivide: float = 1.0
    sparse_as_dense: bool = False
    feedback: ErrorFeedback | None = None  # for int8

    def __call__(
        self,
        grads: Sequence[Any],
        variables: Sequence[Any],
        checks: StepChecks,
        optimizer: Any = None,
        when: Any = True,
        fill: Fill = _zeros_like,
    ) -> list[Any]:
        """Sends nothing if `when` is false. That is a boolean tensor, the same on all ranks."""
        missing = MissingGradients(grads, variables, fill)
        grads = [as_dense(g) if self.sparse_as_dense else g for g in missing.filled]
        sparse = [index for index, grad in enumerate(grads) if is_sparse(grad)]
        dense = [index for index, grad in enumerate(grads) if not is_sparse(grad)]
        packed = [self._pack(grad.values if is_sparse(grad) else grad) for grad in grads]
        inputs = [value for value, _ in packed] + [grads[index].indices for index in sparse]
        outputs = [
            x if index in dense else KerasTensor((None, *x.shape[1:]), dtype_of(x))
            for index, x in enumerate(inputs)
        ]

        def combine(is_due: Any, *own: Any) -> list[Any]:
            group = self.group()
            # A last pass comes added to the earlier ones, which must not be zeroed with it.
            arrays = zero_nans_of_empty_share(own) if when is True or not is_due else own
            checks.has_unsent_passes = not is_due
            if not (is_due and group):
                return [False, *(x.copy() for x in arrays)]
            *reduced, used, flags = self._reduce_dense(
                checks.calls_in(group),
                [arrays[index] for index in dense],
                [missing.has_gradient, checks.flags()],
            )
            is_check_due = checks.read_flags(group, flags, arrays)
            missing.note(used)
            results = dict(zip(dense, reduced, strict=True))
            for index, x in enumerate(arrays):
                if index not in results:
                    # Slices add up where they are applied, so they are only gathered.
                    results[index] = group.all_gather(x, concat=True)
                    if self.op == "avg" and index < len(grads):
                        results[index] /= group.size()
            return [is_check_due, *(results[index] for index in range(len(arrays)))]

        is_check_due, *results = host_call(combine, [when, *inputs], [_FLAG, *outputs])
        weights = [x for x in variables if hasattr(x, "assign")]  # A tape also watches tensors.
        checks.check_if(is_check_due, self.group, weights, optimizer)
        values = [self._unpack(y, ctx) for y, (_, ctx) in zip(results, packed, strict=False)]
        for index, indices in zip(sparse, results[len(grads) :], strict=True):
            values[index] = type(grads[index])(values[index], indices, grads[index].dense_shape)
        return missing.restore(values)

    def _reduce_dense(self, calls: Group, grads: list[Any], counts: list[Any]) -> list[Any]:
        if self.feedback is None:
            return calls.grouped_all_reduce([*grads, *counts], op=self.op)
        exact = calls.grouped_all_reduce_async(counts, op=self.op)
        reduced = calls.grouped_all_reduce(grads, op=self.op, compression=self.feedback)
        self.feedback.clear_unless_finite(reduced)
        return [*reduced, *exact.wait()]

    def _pack(self, x: Any) -> Any:
        x = x if self.predivide == 1 else x / self.predivide
        return (x, None) if self.compression is None else self.compression.compress(x)

    def _unpack(self, x: Any, context: Any) -> Any:
        x = x if self.compression is None else self.compression.decompress(x, context)
        return x if self.predivide == 1 else x * self.predivide
