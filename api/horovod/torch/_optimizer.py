"""Horovod's optimizer: its options for `kungfu.torch.DistributedOptimizer`, and Adasum."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

import kungfu.torch
from kungfu._frameworks._torch_optimizers import parameters_of
from kungfu.horovod._process_sets import ProcessSet, global_process_set, group_of
from kungfu.horovod._reduce_ops import Average, op_name
from kungfu.horovod.torch._compression import Compression, for_optimizer
from kungfu.torch._calls._tracker import ledger_of, resolve_group
from kungfu.torch._checks._checksum import fingerprint
from kungfu.torch._mixins._synchronous import Distributed, distribute
from kungfu.torch._reduction._reducer import Options


class _Adasum(Distributed):
    """Each rank steps by itself, and the changes to each parameter are then combined."""

    _state_is_shared = _is_one_process = False
    _compression: Any

    def _reduce(self, **options: Any) -> None:
        """Gradients stay local."""

    @property
    def _is_alone(self) -> bool:
        group = self._reducer.group
        return (group is not None and not group) or resolve_group(group).size() == 1

    def _must_step_after_overflow(self) -> bool:
        return not self._is_alone

    def _step_together(self, step: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        group = self._reducer.group
        if self._is_alone:
            return step(*args, **options)
        if self._skips_synchronize:
            raise ValueError(
                "Adasum combines the steps themselves, so it cannot skip synchronizing"
            )
        ledger, label = ledger_of(group), self._reducer.label
        self._reducer.drift.run(ledger, self)
        # One that was frozen after backward is still stepped.
        everything = parameters_of(self)
        places = [i for i, p in enumerate(everything) if p.requires_grad or p.grad is not None]
        parameters = [everything[place] for place in places]
        starts = [parameter.detach().clone() for parameter in parameters]
        loss = self._step_unless_overflowed(step, *args, **options)
        with torch.no_grad():
            pairs = list(zip(parameters, starts, strict=True))
            packed = [self._compression.compress(parameter - start) for parameter, start in pairs]
            purpose = f"{label} over the parameters {fingerprint(places)[0]:x}"
            changes = ledger.run("adasum", [change for change, _ in packed], purpose=purpose)
            for (parameter, start), change, (_, ctx) in zip(pairs, changes, packed, strict=True):
                parameter.copy_(start.add_(self._compression.decompress(change, ctx)))
        return loss

    def _step_unless_overflowed(
        self, step: Callable[..., Any], /, *args: Any, **options: Any
    ) -> Any:
        """Does with what a GradScaler has left here as a fused optimizer would."""
        state = vars(self)
        if "found_inf" not in state or self._is_fused:
            return step(*args, **options)
        found_inf, scale = state["found_inf"], state["grad_scale"]
        if found_inf:
            return None
        if scale is not None:
            for parameter in parameters_of(self):
                if parameter.grad is not None:
                    parameter.grad.detach().div_(scale.to(parameter.device))
        state.update(found_inf=None, grad_scale=None)
        return step(*args, **options)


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
    name, group = op_name(op), group_of(process_set)
    if gradient_predivide_factor != 1 and name != "avg":
        raise ValueError("gradient_predivide_factor needs op=hvd.Average")
    if not isinstance(backward_passes_per_step, int) or backward_passes_per_step < 1:
        raise ValueError(
            f"backward_passes_per_step must be a positive integer, not {backward_passes_per_step!r}"
        )
    if num_groups:
        warnings.warn("num_groups is deprecated. Pass groups.", DeprecationWarning, stacklevel=2)
    if not (groups is None or isinstance(groups, list) or (isinstance(groups, int) and groups > 0)):
        raise ValueError(f"groups must be a positive integer or lists of tensors, not {groups!r}")
    if name == "adasum":
        unused = Options(name, None, None, 1.0, False, 1)
        distribute(optimizer, _Adasum, named_parameters, group, unused)
        optimizer._compression = compression
        optimizer._reducer.drift.is_only_of_weights = True
        optimizer.set_backward_passes_per_step(backward_passes_per_step)
        return optimizer
    return kungfu.torch.DistributedOptimizer(
        optimizer,
        named_parameters,
        op=name,
        compression=for_optimizer(compression),
        # Horovod's default forbids more passes. Here they are allowed, and their number is learnt.
        backward_passes_per_step=backward_passes_per_step if backward_passes_per_step > 1 else None,
        predivide=gradient_predivide_factor,
        sparse_as_dense=sparse_as_dense,
        group=group,
    )
