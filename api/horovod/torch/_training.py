"""Horovod's calls on models and optimizers, passed on to those of `kungfu.torch`."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

import kungfu.torch
from kungfu._frameworks._torch_optimizers import check_optimizer, parameters_of
from kungfu.horovod._process_sets import ProcessSet, global_process_set, group_of
from kungfu.horovod._reduce_ops import Average, check_groups, op_name
from kungfu.horovod.torch._compression import Compression, for_optimizer
from kungfu.torch._mixins._adasum import AdasumMixin
from kungfu.torch._mixins._synchronous import (
    BUCKET_BYTES,
    SynchronousMixin,
    distribute,
    named_pairs,
    reduction_options,
)
from kungfu.torch._reduction._bucket import ReductionOptions

__all__ = ["DistributedOptimizer", "broadcast_optimizer_state", "broadcast_parameters", "join"]


class _HorovodMixin(SynchronousMixin):
    """Has the attributes of Horovod's optimizer. Those that ranks must agree on are read-only."""

    # Horovod's default forbids more passes. Here they are allowed, and their number is learnt.
    _learnt_passes = 1
    op = property(lambda self: self._arguments[0])
    gradient_predivide_factor = property(lambda self: self._arguments[1])
    sparse_as_dense = property(lambda self: self._arguments[2])
    process_set = property(lambda self: self._arguments[3])


class _HorovodAdasumMixin(_HorovodMixin, AdasumMixin):
    pass


def DistributedOptimizer(
    optimizer: Any,
    named_parameters: Any = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Makes `optimizer` apply the ranks' average gradient, and returns it.

    `groups` has no effect: gradients always travel in fixed buckets.
    """
    name, group, predivide = op_name(op), group_of(process_set), gradient_predivide_factor
    if predivide != 1 and name != "avg":
        raise ValueError("gradient_predivide_factor needs op=hvd.Average")
    check_groups(groups, num_groups)
    members = [x for part in groups for x in part] if isinstance(groups, list) else []
    if not all(map(torch.is_tensor, members)) or len(set(members)) < len(members):
        raise ValueError("the lists in groups must hold parameters, and each only once")
    if named_parameters is not None:
        _check_names(optimizer, named_parameters := named_pairs(named_parameters))
    if name == "adasum":
        options = ReductionOptions(name, compressor=compression)
    else:
        compression = for_optimizer(compression)
        options = reduction_options(name, compression, predivide, sparse_as_dense, BUCKET_BYTES)
    mixin = _HorovodAdasumMixin if name == "adasum" else _HorovodMixin
    distribute(optimizer, mixin, named_parameters, group, options, backward_passes_per_step)
    optimizer._arguments = op, predivide, sparse_as_dense, process_set
    return optimizer


def _check_names(optimizer: Any, pairs: list[tuple[str, Any]]) -> None:
    check_optimizer(optimizer)
    if repeated := [name for name, n in Counter(name for name, _ in pairs).items() if n > 1]:
        raise ValueError(
            f"The names in named_parameters must be unique, but {repeated[0]!r} is repeated. "
            "Give each model's a prefix, as in model.named_parameters(prefix='encoder')."
        )
    named = {parameter for _, parameter in pairs}
    if unnamed := [x for x in parameters_of(optimizer) if x not in named]:
        raise ValueError(
            f"{len(unnamed)} of the optimizer's parameters are not named in named_parameters. The "
            f"first has shape {list(unnamed[0].shape)}. Name them all, or pass None."
        )


def broadcast_parameters(params: Any, root_rank: int) -> None:
    """Overwrites a state dict's or a list's tensors with those of `root_rank`."""
    if isinstance(params, str) or not isinstance(params, Iterable | torch.nn.Module):
        raise ValueError(f"params must be a state dict or a list, not a {type(params).__name__}")
    kungfu.torch.broadcast_parameters(params, root_rank)


def broadcast_optimizer_state(optimizer: Any, root_rank: int, model: Any = None) -> None:
    """Gives every rank the optimizer state and options of `root_rank`. `model` is not needed."""
    kungfu.torch.broadcast_optimizer_state(optimizer, root_rank)


def join(device: int = -1) -> int:
    """As `kungfu.torch.join`. `device` is not needed: the zeros come from host memory."""
    return kungfu.torch.join()
