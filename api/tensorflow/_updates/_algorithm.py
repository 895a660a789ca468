"""Runs one of `kungfu.algorithms` around a Keras optimizer's step.

A step is compiled once, but which arrays the algorithm needs changes from step to step. So the
step asks first, and copies arrays to the host only in a branch that it takes if they are needed.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from keras import KerasTensor, ops

from kungfu._core import resolve_group
from kungfu.algorithms import AdaptiveSGD, Algorithm, SynchronousSGD
from kungfu.tensorflow._host_calls._any_backend import branch, host_call, host_scalar, plain_python
from kungfu.tensorflow._internals._keras import pass_counter, trained_variables
from kungfu.tensorflow._models import innermost
from kungfu.tensorflow._tensors import as_dense, assign, dtype_of, is_sparse, scaled
from kungfu.tensorflow._updates._gradients import MissingGradients
from kungfu.tensorflow._updates._rule import Apply, UpdateRule
from kungfu.tensorflow._updates._weighting import zero_nans_of_empty_share


def _flatten(arrays: Sequence[Any]) -> Any:
    """The arrays joined in a new one, in float64 if any of them is. None if there are none."""
    if not arrays:
        return None
    dtype = np.float64 if any(x.dtype == np.float64 for x in arrays) else np.float32
    return np.concatenate([np.ravel(x) for x in arrays], dtype=dtype, casting="same_kind")


def _unflatten(flat: Any, like: Sequence[Any]) -> list[Any]:
    if not like:
        return []
    parts = np.split(flat, np.cumsum([x.size for x in like])[:-1])
    return [part.reshape(x.shape) for part, x in zip(parts, like, strict=True)]


def _change_flat(hook: Callable[[Any], None], *arrays: Any) -> list[Any]:
    hook(flat := _flatten(arrays))
    return _unflatten(flat, arrays)


class AlgorithmRule(UpdateRule):
    """Hands flat copies of the weights and gradients to the algorithm's hooks."""

    algorithm: Algorithm
    # For each gradient of this step, whether it is sparse on all ranks. None if they stay local.
    _all_sparse: Any = None

    def __init__(self, algorithm: Algorithm, on_step: Callable[[], Any] = lambda: None) -> None:
        super().__init__(lambda: resolve_group(algorithm.chosen_group))
        self.algorithm, self._on_step = algorithm, on_step

    @property
    def is_synchronous(self) -> bool:
        if isinstance(self.algorithm, AdaptiveSGD):
            return self.algorithm.step > self.algorithm.change_step
        return isinstance(self.algorithm, SynchronousSGD)

    @plain_python
    def synchronize(self, variables: Sequence[Any]) -> None:
        replace = partial(_change_flat, self.algorithm.synchronize)
        assign(variables, host_call(replace, variables, variables))

    def _may_need(self, what: str) -> bool:
        """Whether the algorithm overrides that property, which the base class keeps false."""
        return getattr(type(self.algorithm), what) is not getattr(Algorithm, what)

    def _step(self, optimizer: Any, grads: list[Any], variables: list[Any], apply: Apply) -> None:
        # Not only `variables`: one that is left out of this step may still differ between ranks.
        trained = trained_variables(optimizer)
        weights = trained if self._may_need("needs_weights_before") else []
        slots = list(optimizer.variables) if self._may_need("needs_same_optimizer_state") else []
        missing = MissingGradients(grads if self._may_need("needs_gradients") else [], variables)
        # Ranks that have stepped apart may have different loss scales.
        scale = getattr(optimizer, "dynamic_scale", None)
        own = [grad if scale is None else scaled(grad, 1 / scale.value) for grad in missing.filled]
        sent, sparse = list(map(as_dense, own)), np.array(list(map(is_sparse, own)), "float32")
        first_slot = len(weights)
        first_gradient = first_slot + len(slots)

        def before(_: Any, *arrays: Any) -> list[Any]:
            parts = arrays[:first_slot], arrays[first_slot:first_gradient], arrays[first_gradient:]
            is_due = False
            if self.algorithm.needs_gradients:
                group = self.group()
                counts = [missing.has_gradient, sparse, self.checks.flags()]
                used, sparse_on, flags = group.grouped_all_reduce(counts)
                self._all_sparse = sparse_on == group.size()
                is_due = self.checks.read_flags(group, flags, parts[2]) and self.is_synchronous
                missing.note(used)
            return [is_due, *self._before(*parts)]

        is_check_due, *results = _call_unless(
            self._skip_before,
            [pass_counter(innermost(optimizer))],
            before,
            [False, *weights, *slots, *sent] if weights or slots or sent else [],
        ) or [False]
        assign([*weights, *slots], results[:first_gradient])
        if sent:
            self.checks.check_if(is_check_due, self.group, trained, optimizer)
            grads = results[first_gradient:]
            if type(self.algorithm) in (SynchronousSGD, AdaptiveSGD):  # Their result is the mean.
                for index in np.flatnonzero(sparse).tolist():
                    grads[index] = self._as_slices(index, own[index], grads[index])
            if scale is not None:
                grads = [scaled(grad, scale.value) for grad in grads]
            grads = missing.restore(grads)
        apply(grads)
        weights = trained if self._may_need("needs_weights_after") else []
        spans = pairwise(accumulate((math.prod(v.shape) for v in weights), initial=0))
        pairs = zip(weights, spans, strict=True)
        self.algorithm.frozen = [slice(*span) for v, span in pairs if not v.trainable]
        after = partial(_change_flat, self.algorithm.after_step)
        assign(weights, _call_unless(self._skip_after, [], after, weights))

    def _as_slices(self, index: int, own: Any, mean: Any) -> Any:
        """`mean` as one process would have it. Keras squares and clips a repeated row in parts."""

        def gather(values: Any, rows: Any, dense: Any) -> list[Any]:
            if self._all_sparse is None:
                return [values.copy(), rows.copy()]
            if not self._all_sparse[index]:
                return [dense.copy(), np.arange(len(dense))]
            group, (values,) = self.group(), zero_nans_of_empty_share([values])
            values, rows = (group.all_gather(x, concat=True) for x in (values, rows))
            return [values / group.size(), rows]

        parts = [own.values, own.indices]
        outputs = [KerasTensor((None, *x.shape[1:]), dtype_of(x)) for x in parts]
        return type(own)(*host_call(gather, [*parts, mean], outputs), own.dense_shape)

    def _skip_before(self, iterations: Any) -> bool:
        algorithm, self._all_sparse = self.algorithm, None
        # A model that was loaded from a file goes on from its optimizer's count.
        algorithm.step = algorithm.step or int(iterations)
        algorithm.prepare()
        needs_arrays = algorithm.needs_weights_before or algorithm.needs_gradients
        if needs_arrays or algorithm.needs_same_optimizer_state:
            return False
        algorithm.before_step(None)
        return True

    def _before(self, weights: Any, slots: Any, grads: Any) -> list[Any]:
        algorithm = self.algorithm
        if algorithm.needs_same_optimizer_state:
            slots = [algorithm.prepare().broadcast(slot) for slot in slots]
        else:
            slots = [slot.copy() for slot in slots]
        algorithm.describe_parameters([grad.size for grad in grads])
        flat_weights, flat_grads = _flatten(weights), _flatten(zero_nans_of_empty_share(grads))
        algorithm.before_step(flat_weights, flat_grads)
        self._on_step()
        return [*_unflatten(flat_weights, weights), *slots, *_unflatten(flat_grads, grads)]

    def _skip_after(self) -> bool:
        if self.algorithm.needs_weights_after:
            return False
        self.algorithm.after_step(None)
        return True


def _call_unless(
    skip: Callable[..., bool], inputs: list[Any], function: Callable[..., Any], arrays: list[Any]
) -> list[Any]:
    """`arrays` if `skip(*inputs)`, otherwise `function(*arrays)`."""
    is_skipped = host_scalar(skip, inputs, "bool")
    if not arrays:
        return []
    tensors = [ops.convert_to_tensor(x) for x in arrays]
    return branch(is_skipped, lambda: tensors, lambda: host_call(function, tensors, tensors))
