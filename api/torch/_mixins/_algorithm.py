"""`AlgorithmOptimizer`: runs one of `kungfu.algorithms` around an optimizer's step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

import kungfu as kf
from kungfu._frameworks._torch_optimizers import parameters_of
from kungfu._frameworks._torch_tensors import is_dense, refuse_subclass
from kungfu.algorithms import Algorithm, SynchronousSGD
from kungfu.info import nccl_built
from kungfu.torch._broadcasting._overwriting import overwrite
from kungfu.torch._broadcasting._state import broadcast_optimizer_state
from kungfu.torch._calls._tracker import tracker_of
from kungfu.torch._checks._checksum import deep_checksum, fingerprint
from kungfu.torch._checks._drift import DriftCheck, DriftSummary
from kungfu.torch._checks._gradient_changes import GradientWatches, refuse_changes
from kungfu.torch._mixins._base import OptimizerMixin, check_wrappable, wrap

_STATE_KEY = "kungfu_algorithm"
_WHOLE = slice(None)


class FlatCopy:
    """Tensors like `models` as one array, in float32 unless one has more precision.

    It is NumPy's, unless they are on one GPU and the algorithm can all-reduce it there.
    """

    def __init__(self, models: Sequence[Any], algorithm: Algorithm) -> None:
        reals = [_real(tensor) for tensor in models]
        dtype = "float64" if any(tensor.dtype == torch.float64 for tensor in reals) else "float32"
        self.sizes = [tensor.numel() for tensor in reals]
        self.spans = [slice(*ends) for ends in pairwise(accumulate(self.sizes, initial=0))]
        is_on_gpu = len({tensor.device for tensor in reals}) == 1 and reals[0].is_cuda
        if is_on_gpu and algorithm.takes_gpu_tensors and nccl_built():
            with torch.inference_mode(False):
                self.array = flat = reals[0].new_empty(sum(self.sizes), dtype=getattr(torch, dtype))
        else:
            self.array = kf.empty(sum(self.sizes), dtype)
            flat = torch.from_numpy(self.array)
        parts = flat.split(self.sizes)
        self._parts = [part.view(real.shape) for part, real in zip(parts, reals, strict=True)]

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def read(self, tensors: Sequence[Any], span: slice = _WHOLE) -> Any:
        """Copies in the tensors that overlap `span`, and returns the array. None is zeros."""
        for part, tensor in self._pairs(tensors, span):
            if tensor is None:
                part.zero_()
            else:
                part.copy_(_real(tensor.to_dense().resolve_conj()))
        return self.array

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def write(self, tensors: Sequence[Any], span: slice = _WHOLE) -> None:
        for part, tensor in self._pairs(tensors, span):
            if tensor is not None:
                _real(tensor).copy_(part)

    def _pairs(self, tensors: Sequence[Any], span: slice) -> Iterator[tuple[Any, Any]]:
        start, stop, _ = span.indices(len(self.array))
        for part, tensor, own in zip(self._parts, tensors, self.spans, strict=True):
            if own.stop > start and own.start < stop:
                yield part, tensor


def _real(tensor: Any) -> Any:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _is_trained(parameter: Any) -> bool:
    return parameter.requires_grad or parameter.grad is not None


class AlgorithmMixin(OptimizerMixin):
    """Calls the algorithm's hooks, on flat copies of the weights and gradients."""

    algorithm: Algorithm
    _drift: DriftCheck
    # Ranks differ in a parameter that has been trained, so it is still exchanged once frozen.
    _ever_trained: set[Any]
    _layout: list[Any] | None = None
    _flat_gradients: FlatCopy | None = None
    _combined: list[Any] | None = None  # what `synchronize` left in each `.grad`

    def _before_scaler_step(self) -> bool:
        self._watches.freeze_verdict()  # The scaler is about to go through the gradients itself.
        return True  # The other ranks expect this one's step even after an overflow.

    @property
    def _is_synchronous(self) -> bool:
        return isinstance(self.algorithm, SynchronousSGD)

    def synchronize(self) -> None:
        """Makes every `.grad` final now. Where the algorithm keeps them local, they already are."""
        parameters = self._trained()
        self.algorithm.prepare()
        if self.algorithm.needs_gradients:
            self._before_step(parameters, "synchronize()")
            self._combined = [parameter.grad for parameter in parameters]

    def synchronize_weights(self, model: Any = None) -> None:
        """Gives all ranks the mean of their weights, and of `model`'s weights and buffers."""
        parameters = self._trained()
        others = self._others_that_differ(parameters, model)
        with self._weights(parameters) as weights:
            self.algorithm.synchronize(weights)
        self._average(others)

    @contextmanager
    def averaged(self, model: Any = None) -> Iterator[None]:
        """As `synchronize_weights`, but each rank gets its own back afterwards. For evaluation."""
        parameters = self._trained()
        others = self._others_that_differ(parameters, model)
        # Buffers that are the same now may still be changed inside the block.
        buffers = [] if model is None else [x for x in model.buffers() if x.is_floating_point()]
        own = {x: x.detach().to("cpu", copy=True) for x in (*parameters, *others, *buffers)}
        try:
            with self._weights(parameters) as weights:
                weights[:] = self.algorithm.average(weights)
            self._average(others)
            yield
        finally:
            for tensor, saved in own.items():
                overwrite(tensor, saved)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = super().state_dict()  # type: ignore[misc]
        # As tensors, since torch.load refuses NumPy arrays by default.
        own = _convert(self.algorithm.state_dict(), np.ndarray, torch.from_numpy)
        own["trained"] = [i for i, p in enumerate(parameters_of(self)) if p in self._ever_trained]
        return state | {_STATE_KEY: own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads a state, which may also be a plain optimizer's, or one of another algorithm."""
        super().load_state_dict(state)  # type: ignore[misc]
        if (own := state.get(_STATE_KEY, {})).get("kind") == type(self.algorithm).__name__:
            parameters = parameters_of(self)
            self._ever_trained = {parameters[index] for index in own.get("trained", ())}
            self._layout = self._combined = None
            self._watches.end()
            self.algorithm.load_state_dict(_convert(own, torch.Tensor, lambda x: x.cpu().numpy()))

    def zero_grad(self, *args: Any, **options: Any) -> None:
        self._combined = None
        self._watches.end()
        super().zero_grad(*args, **options)  # type: ignore[misc]

    def _take_step(self, step: Callable[..., Any], closure: Any = None, **options: Any) -> Any:
        algorithm, loss = self.algorithm, None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        parameters = self._trained()
        algorithm.prepare()
        if closure is not None:
            options["closure"] = _replaying(closure, loss, only_once=algorithm.needs_gradients)
        self._watches.freeze_verdict()
        if not self._before_step(parameters, "step()", self._unscale()):
            loss = step(**options)
        if algorithm.needs_weights_after:
            pairs = zip(parameters, self._flat_weights.spans, strict=True)
            algorithm.frozen = [span for p, span in pairs if not _is_trained(p)]
        span = algorithm.span_after(len(self._flat_weights.array))
        with self._weights(parameters, algorithm.needs_weights_after, span) as weights:
            algorithm.after_step(weights)
        if self._drift.has_just_started:
            self._drift.check_first_step(tracker_of(algorithm.prepare()), self)
        return loss

    def _before_step(self, parameters: list[Any], call: str, has_overflowed: bool = False) -> bool:
        """Runs the algorithm's first hook. Returns whether to skip the step, for an overflow."""
        algorithm, gradients = self.algorithm, None
        if algorithm.needs_gradients:
            users, sparse_dimensions, is_local, has_overflowed = self._agree(
                parameters, call, has_overflowed
            )
            if not is_local:
                return has_overflowed
        if algorithm.needs_same_optimizer_state:
            broadcast_optimizer_state(self, group=algorithm.prepare())
        if algorithm.needs_gradients:
            flat = self._flat_gradients = self._flat_gradients or FlatCopy(parameters, algorithm)
            gradients = flat.read([parameter.grad for parameter in parameters])
        with self._weights(parameters, algorithm.needs_weights_before) as weights:
            algorithm.before_step(weights, gradients)
        if gradients is not None:
            # A parameter that no rank used keeps None.
            for parameter, count in zip(parameters, users, strict=True):
                if count and (parameter.grad is None or parameter.grad.layout != torch.strided):
                    parameter.grad = torch.empty_like(parameter)
            flat.write([parameter.grad for parameter in parameters])
            for parameter, dimensions in zip(parameters, sparse_dimensions, strict=True):
                if dimensions:
                    parameter.grad = parameter.grad.to_sparse(dimensions)
        return has_overflowed

    @contextmanager
    def _weights(
        self, parameters: list[Any], are_needed: bool = True, span: slice = _WHOLE
    ) -> Iterator[Any]:
        """Gives the flat weights to change, or None."""
        yield self._flat_weights.read(parameters, span) if are_needed else None
        if are_needed:
            self._flat_weights.write(parameters, span)

    def _agree(
        self, parameters: list[Any], call: str, has_overflowed: bool
    ) -> tuple[Any, list[int], bool, bool]:
        """Finds how many ranks have each gradient, and its sparse dimensions if all are sparse.

        Then whether any are uncombined, and whether any overflowed.
        """
        algorithm, (combined, self._combined) = self.algorithm, (self._combined, None)
        group, grads = algorithm.prepare(), [parameter.grad for parameter in parameters]
        is_local = combined is None or list(map(id, combined)) != list(map(id, grads))
        is_local |= any(watch.saw_backward for watch in self._watches)
        tracker, drift = tracker_of(group), DriftSummary(1, unchecked=1)
        if group.size() > 1 and not algorithm.needs_same_optimizer_state:
            drift = self._drift.summarize(tracker, self)
        flags = is_local, has_overflowed, *self._watches.report()
        axes = [grad.sparse_dim() if grad is not None and grad.is_sparse else 0 for grad in grads]
        counts = *(grad is not None for grad in grads), *map(bool, axes), *axes
        own = np.array([*flags, *drift, *counts], np.float64)
        total = algorithm.calls_in(group, call).all_reduce(own)
        local, overflowed, edited, shifted, *rest = total.tolist()
        users, sparse, all_axes = np.reshape(rest[len(drift) :], (3, len(grads))).tolist()
        triples = zip(users, sparse, all_axes, strict=True)
        dimensions = [int(axes // n) if n and n == m else 0 for n, m, axes in triples]
        if group.size() > 1:
            refuse_changes(self._drift.label, edited, shifted, (n / group.size() for n in users))
            self._drift.check(tracker, self, DriftSummary(*rest[: len(drift)]))
        self._watches.end()
        return users, dimensions, bool(local), bool(overflowed)

    def _trained(self) -> list[Any]:
        """The parameters to exchange. If they have changed, makes new flat copies."""
        everything = parameters_of(self)
        self._ever_trained.update(filter(_is_trained, everything))
        places = [i for i, p in enumerate(everything) if p in self._ever_trained]
        trained = [everything[place] for place in places]
        layout = [(id(p), p.dtype, p.shape) for p in trained]
        if layout != self._layout:
            self._watch_parameters()
            if self._layout is not None:
                self.algorithm.drop_exchanges()
            self._layout, self._flat_gradients = layout, None
            self._flat_weights = FlatCopy(trained, self.algorithm)
            summary = fingerprint([places, [p.shape for p in trained]])[0]
            self.algorithm.describe_parameters(self._flat_weights.sizes, f"{summary:x}")
        return trained

    def _others_that_differ(self, trained: list[Any], model: Any) -> list[Any]:
        """The untrained tensors that differ between ranks. A mean would only round the rest."""
        if not isinstance(model, torch.nn.Module | None):
            raise TypeError(f"model must be a torch.nn.Module or None, not {type(model).__name__}")
        named = dict.fromkeys(parameters_of(self), "a parameter")
        if model is not None:
            named |= {x: name for name, x in (*model.named_parameters(), *model.named_buffers())}
        for tensor in trained:
            del named[tensor]
        for tensor, name in named.items():
            refuse_subclass(tensor, name)
        others = [x for x in named if x.is_floating_point() or x.is_complex()]
        if not others:
            return []
        calls = self.algorithm.calls_in(self.algorithm.prepare(), "the mean")
        sums = calls.all_gather(np.array(list(map(deep_checksum, others)), np.int64))
        return [x for x, differs in zip(others, (sums != sums[0]).any(0), strict=True) if differs]

    def _average(self, tensors: list[Any]) -> None:
        calls = self.algorithm.calls_in(self.algorithm.prepare(), "the mean")
        for tensor in tensors:
            mean = calls.all_reduce(tensor.detach().to_dense(), op="avg")
            overwrite(tensor, mean if is_dense(tensor) else mean.to_sparse(layout=tensor.layout))


def AlgorithmOptimizer(optimizer: Any, algorithm: Algorithm) -> Any:
    """Makes `optimizer.step()` run one of `kungfu.algorithms`, and returns `optimizer`."""
    check_wrappable(optimizer)
    if not isinstance(algorithm, Algorithm):
        raise TypeError(f"algorithm must be an instance from kungfu.algorithms, not {algorithm!r}")
    optimizer.algorithm, optimizer._ever_trained = algorithm, set()
    optimizer._drift = DriftCheck(f"the {type(algorithm).__name__} optimizer", {})
    wrap(optimizer, AlgorithmMixin, GradientWatches())
    optimizer.has_shared_weights = optimizer.has_shared_state = optimizer._is_synchronous
    if isinstance(algorithm, SynchronousSGD) and algorithm.monitors:
        optimizer.monitor = algorithm.monitors[0]
    return optimizer


def _replaying(closure: Callable[[], Any], loss: Any, *, only_once: bool) -> Callable[[], Any]:
    """A closure whose first call returns `loss`, since it has run once before the algorithm."""
    losses = [loss]

    def replay() -> Any:
        if not losses and only_once:
            raise ValueError(
                "This optimizer takes several gradients in one step, and only the first would be "
                "averaged. Use kungfu.torch.DistributedOptimizer."
            )
        return losses.pop() if losses else closure()

    return replay


def _convert(state: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(state, Mapping):
        return {key: _convert(value, kind, convert) for key, value in state.items()}
    if isinstance(state, list):
        return [_convert(value, kind, convert) for value in state]
    return convert(state) if isinstance(state, kind) else state
