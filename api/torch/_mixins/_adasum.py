"""Horovod's Adasum optimizer, which combines the ranks' steps rather than their gradients."""

from collections.abc import Callable
from typing import Any

import torch

from kungfu import Group
from kungfu._core import resolve_group
from kungfu._frameworks._torch_optimizers import parameters_of, reducers
from kungfu.torch._calls._tracker import tracker_of
from kungfu.torch._checks._checksum import fingerprint
from kungfu.torch._mixins._base import unscale
from kungfu.torch._mixins._synchronous import SynchronousMixin, distribute
from kungfu.torch._reduction._reducer import ReductionOptions


class AdasumMixin(SynchronousMixin):
    """Each rank steps by itself, and the changes to each parameter are then combined."""

    has_shared_state = _is_synchronous = False

    def _reduce(self, **options: Any) -> None:
        """Does nothing, since gradients stay local."""

    @property
    def _is_alone(self) -> bool:
        group = self._reducer.group
        return (group is not None and not group) or resolve_group(group).size() == 1

    def _before_scaler_step(self) -> Any:
        # The other ranks expect this one's step even after an overflow.
        return self._is_fused or not self._is_alone

    def _take_step(self, step: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if self._is_alone:
            return step(*args, **options)
        if self._skips_synchronize:
            raise ValueError(
                "Adasum combines the steps themselves, so it cannot skip synchronizing"
            )
        tracker, label = tracker_of(self._reducer.group), self._reducer.label
        compressor = self._reducer.options.compressor
        self._reducer.drift.run(tracker, self)
        # One that was frozen after backward is still stepped.
        everything = parameters_of(self)
        places = [i for i, p in enumerate(everything) if p.requires_grad or p.grad is not None]
        parameters = [everything[place] for place in places]
        starts = [parameter.detach().clone() for parameter in parameters]
        loss = self._step_unless_overflowed(step, *args, **options)
        with torch.no_grad():
            pairs = list(zip(parameters, starts, strict=True))
            packed = [compressor.compress(parameter - start) for parameter, start in pairs]
            purpose = f"{label} over the parameters {fingerprint(places)[0]:x}"
            changes = tracker.run("adasum", [change for change, _ in packed], purpose=purpose)
            for (parameter, start), change, (_, ctx) in zip(pairs, changes, packed, strict=True):
                parameter.copy_(start.add_(compressor.decompress(change, ctx)))
        return loss

    def _step_unless_overflowed(
        self, step: Callable[..., Any], /, *args: Any, **options: Any
    ) -> Any:
        """Under a GradScaler, unscales the gradients or skips the step, as fused optimizers do."""
        state = vars(self)
        if "found_inf" not in state or self._is_fused:
            return step(*args, **options)
        if state["found_inf"]:
            return None
        unscale(parameters_of(self), state["grad_scale"])
        state.update(found_inf=None, grad_scale=None)
        return step(*args, **options)


def AdasumOptimizer(
    optimizer: Any, named_parameters: Any, compressor: Any, group: Group | None
) -> Any:
    options = ReductionOptions("adasum", compressor=compressor)
    distribute(optimizer, AdasumMixin, named_parameters, group, options)
    reducers[optimizer].drift.checks_only_weights = True
    return optimizer
