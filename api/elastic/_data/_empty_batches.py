"""Lets any torch model and loss take a batch of no rows, on a rank whose share is empty.

The script itself sees no rows, so whatever it sums or counts stays right. For that step:

- A function or module that refuses no rows is called with made-up ones, twice, with different
  numbers of them. What differs between the two results comes from the rows, and is taken out.
- A sharded model makes collectives as it runs, so it is called only once, with one made-up row.
- A reduction of no rows, such as their mean, is 0. So is any product with the sampler's weight.
- A gradient that is not finite is 0 times something, so it becomes 0. That happens where it
  arises, so that a term which needs no rows, such as a penalty on the weights, still counts.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kungfu import KungFuError
from kungfu._frameworks._torch_private import BatchNormBase
from kungfu.elastic._data._autograd import (
    BACKWARD_FUNCTIONS,
    eagerly,
    is_sharded,
    nodes_of,
    reduced_parameters,
)
from kungfu.elastic._data._batches import leaves_of, map_leaves
from kungfu.elastic._data._weighting import ZERO_WEIGHT

# Not every Exception: checkpointing ends a forward pass with one of its own.
_REFUSALS = (RuntimeError, ValueError, IndexError, AssertionError, ArithmeticError)
_TAKE_SHAPES = frozenset(["view", "reshape", "unflatten"])
_IDENTITIES = {"max": -math.inf, "amax": -math.inf, "min": math.inf, "amin": math.inf}
_TRIAL_ROWS, _ROWS = 3, 2  # With 1, squeeze() and broadcasting would behave otherwise.

_call_plainly = torch.nn.Module.__call__


@contextmanager
def allowing_empty_batches() -> Iterator[None]:
    """The context of one step with an empty share."""
    if torch.nn.Module.__call__ is not _call_plainly:
        yield  # The whole share is empty, or another sampler's is too.
        return
    mode = _EmptyBatchMode()
    # No hook of torch's can catch what a module raises. torch.fx replaces this method too.
    torch.nn.Module.__call__ = lambda *args, **kwargs: mode.call_module(*args, **kwargs)
    try:
        with eagerly(), mode:
            yield
    finally:
        torch.nn.Module.__call__ = _call_plainly


class _EmptyBatchMode(TorchFunctionMode):  # type: ignore[misc]
    """Intercepts every torch function, and through `call_module` every module."""

    def __init__(self) -> None:
        super().__init__()
        self._is_suspended = False
        self._rows = 0  # made up for the module that is running
        # The results of the batch norms so far, and how many of them the present attempt has used.
        self._norms: list[Any] = []
        self._norms_used = 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if function in BACKWARD_FUNCTIONS:
            return self._backward(function, args, kwargs)
        try:
            result = function(*args, **kwargs)
        except _REFUSALS as error:
            # x[0] must not give the script a sample that does not exist.
            if name == "__getitem__" or not _lacks_rows([args, kwargs]):
                raise
            call = partial(_call_function, function, name in _TAKE_SHAPES)
            result = _with_made_up_rows(call, args, kwargs, error)
            if name in _IDENTITIES and _is_float(result) and not result.requires_grad:
                result.fill_(_IDENTITIES[name])
            return result
        if not (_is_float(result) and result.numel()):
            return result
        is_weighted = "mul" in name and any(x is ZERO_WEIGHT for x in args)
        is_reduction = _lacks_rows(args[:1]) and not name.startswith("new_")
        if is_weighted or (is_reduction and result.isnan().all()):
            result.data.zero_()
        return result

    def call_module(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_suspended:
            # Checkpointing runs the module again in backward, where torch has left the mode.
            with self._setting("_is_suspended", False), self:
                return self.call_module(module, *args, **kwargs)
        if isinstance(module, BatchNormBase) and args and (self._rows or _has_no_rows(args[0])):
            return self._normalize(module, *args, **kwargs)
        if self._rows or not _lacks_rows([args, kwargs]):
            return _call_plainly(module, *args, **kwargs)
        if any(map(is_sharded, module.modules())):
            # One row, since no other rank has more in a step that leaves this one none.
            args, kwargs = map_leaves(partial(_filled, 1, 1), [args, kwargs])
            with self._setting("_rows", 1):
                return map_leaves(_without_only_row, _call_plainly(module, *args, **kwargs))
        before, norms_used = _copy_buffers(module), self._norms_used
        attributes = [(vars(part), vars(part).copy()) for part in module.modules()]
        try:
            return _call_plainly(module, *args, **kwargs)
        except KungFuError:
            raise
        except _REFUSALS as error:
            after = {}

            def call(rows: int, args: Any, kwargs: Any) -> Any:
                _load_buffers(before)
                for own, saved in attributes:  # such as a count of the steps
                    own.update(saved)
                self._norms_used = norms_used
                with self._setting("_rows", rows):
                    result = _call_plainly(module, *args, **kwargs)
                after[rows] = _copy_buffers(module)
                return result

            result = _with_made_up_rows(call, args, kwargs, error)
        del self._norms[self._norms_used :]
        # A buffer that needs no rows, such as spectral norm's, keeps step with the other ranks'.
        trial, last = after[_TRIAL_ROWS], after[_ROWS]
        _load_buffers({key: x for key, x in before.items() if not _equal(trial[key], last[key])})
        return result

    def _normalize(self, norm: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a batch norm only once, on no rows and within the graph: it may make collectives."""
        if self._rows == _TRIAL_ROWS:
            return x
        if self._norms_used == len(self._norms):
            self._norms.append(_call_plainly(norm, x[:0] if self._rows else x, *args, **kwargs))
        result, self._norms_used = self._norms[self._norms_used], self._norms_used + 1
        return x + result.sum() if self._rows else result

    def _backward(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Runs backward so that every gradient that is not finite becomes 0."""
        nodes = nodes_of(args[0])
        for parameter, reducer in reduced_parameters(nodes):
            if parameter.grad is None:
                reducer.placeholders.add(parameter)
        with ExitStack() as hooks, self._setting("_is_suspended", True):
            for node in nodes:
                hooks.enter_context(node.register_hook(lambda made, _: tuple(map(_finite, made))))
            return function(*args, **kwargs)

    @contextmanager
    def _setting(self, name: str, value: Any) -> Iterator[None]:
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)


def _call_function(function: Any, takes_shape: bool, rows: int, args: Any, kwargs: Any) -> Any:
    if takes_shape:
        shape = map_leaves(lambda n: rows if type(n) is int and n == 0 else n, args[1:])
        args = args[0], *shape
    return function(*args, **kwargs)


def _with_made_up_rows(call: Callable[..., Any], args: Any, kwargs: Any, error: Exception) -> Any:
    """Makes a call that refused no rows on made-up ones, and takes those out of its result."""
    # An integer may be a length, which cannot be 0, or an index into a table of one entry.
    for integer in (1, 0):
        trial_inputs, inputs = (
            map_leaves(partial(_filled, rows, integer), [args, kwargs])
            for rows in (_TRIAL_ROWS, _ROWS)
        )
        with suppress(*_REFUSALS), torch.no_grad():
            trial = call(_TRIAL_ROWS, *trial_inputs)
            break
    else:
        raise error
    return map_leaves(_without_rows, call(_ROWS, *inputs), trial)


def _filled(rows: int, integer: int, x: Any) -> Any:
    """Gives a tensor of no rows `rows` made-up ones."""
    if not _has_no_rows(x):
        return x
    shape = [length or rows for length in x.shape]
    value = 1 / rows if x.is_floating_point() else integer
    # The sum adds nothing, and keeps what came before in the graph.
    return x.new_full(shape, value) + x.sum().to(x.dtype)


def _without_rows(x: Any, trial: Any) -> Any:
    """Takes out of a result whatever differs from the trial's, which had more rows."""
    if not isinstance(x, torch.Tensor) or _equal(x, trial):
        return x
    if x.shape == trial.shape:
        return _zeroed(x)
    lengths = zip(x.shape, trial.shape, strict=True)
    return x[tuple(slice(None if length == other else 0) for length, other in lengths)]


def _without_only_row(x: Any) -> Any:
    """With no trial to compare, the shape tells the row's axis: [1, V], [T, 1, V] or [1 * T, V]."""
    if not isinstance(x, torch.Tensor):
        return x
    if x.dim() == 0:
        return _zeroed(x)
    return x.narrow(x.shape.index(1) if 1 in x.shape[:-1] else 0, 0, 0)


def _zeroed(x: Any) -> Any:
    # Unlike a product with 0, this removes NaN. Unlike new zeros, it stays in the graph.
    return x.masked_fill(x.new_ones((), dtype=torch.bool), 0)


def _copy_buffers(module: Any) -> dict[tuple[Any, str], Any]:
    return {
        (part, name): buffer.clone()
        for part in module.modules()
        if not isinstance(part, BatchNormBase)
        for name, buffer in part.named_buffers(recurse=False, remove_duplicate=False)
    }


def _load_buffers(copies: dict[tuple[Any, str], Any]) -> None:
    for (part, name), copy in copies.items():
        if not _equal(buffer := getattr(part, name), copy):
            buffer.data = copy.clone()


def _lacks_rows(tree: Any) -> bool:
    return any(map(_has_no_rows, leaves_of(tree)))


def _has_no_rows(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.numel() == 0


def _is_float(x: Any) -> bool:
    return type(x) is torch.Tensor and x.is_floating_point() and x.layout == torch.strided


def _equal(x: Any, y: Any) -> bool:
    return bool(x.layout != torch.strided or torch.equal(x, y))


def _finite(gradient: Any) -> Any:
    is_dense = gradient is not None and gradient.layout == torch.strided
    return gradient.nan_to_num(0, 0, 0) if is_dense else gradient
