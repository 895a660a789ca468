"""Horovod's calls on models and optimizers, passed on to those of `kungfu.torch`."""

import warnings
from typing import Any

import kungfu.torch
from kungfu.horovod._process_sets import ProcessSet, global_process_set, group_of
from kungfu.horovod._reduce_ops import Average, op_name
from kungfu.horovod.torch._compression import Compression, for_optimizer
from kungfu.torch._mixins._adasum import AdasumMixin
from kungfu.torch._mixins._synchronous import check_positive, distribute
from kungfu.torch._reduction._bucket import ReductionOptions

__all__ = ["DistributedOptimizer", "broadcast_optimizer_state", "broadcast_parameters", "join"]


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
    name, group, passes = op_name(op), group_of(process_set), backward_passes_per_step
    if gradient_predivide_factor != 1 and name != "avg":
        raise ValueError("gradient_predivide_factor needs op=hvd.Average")
    check_positive(passes, "backward_passes_per_step")
    if num_groups:
        warnings.warn("num_groups is deprecated. Pass groups.", DeprecationWarning, stacklevel=2)
    if not (groups is None or isinstance(groups, list) or (isinstance(groups, int) and groups > 0)):
        raise ValueError(f"groups must be a positive integer or lists of tensors, not {groups!r}")
    if name == "adasum":
        options = ReductionOptions(name, compressor=compression)
        return distribute(optimizer, AdasumMixin, named_parameters, group, options, passes)
    return kungfu.torch.DistributedOptimizer(
        optimizer,
        named_parameters,
        op=name,
        compression=for_optimizer(compression),
        # Horovod's default forbids more passes. Here they are allowed, and their number is learnt.
        backward_passes_per_step=passes if passes > 1 else None,
        predivide=gradient_predivide_factor,
        sparse_as_dense=sparse_as_dense,
        group=group,
    )


def broadcast_parameters(params: Any, root_rank: int) -> None:
    """Overwrites a state dict's or a list's tensors with those of `root_rank`."""
    kungfu.torch.broadcast_parameters(params, root_rank)


def broadcast_optimizer_state(optimizer: Any, root_rank: int, model: Any = None) -> None:
    """Gives every rank the optimizer state and options of `root_rank`. `model` is not needed."""
    kungfu.torch.broadcast_optimizer_state(optimizer, root_rank)


def join(device: int = -1) -> int:
    """As `kungfu.torch.join`. `device` is not needed: the zeros come from host memory."""
    return kungfu.torch.join()
