"""Horovod's Adasum optimizer, which combines the ranks' steps rather than their gradients."""

from collections.abc import Callable
from typing import Any

import torch

from kungfu._frameworks._torch_optimizers import parameters_of
from kungfu.torch._checks._checksum import fingerprint
from kungfu.torch._mixins._synchronous import SynchronousMixin


class AdasumMixin(SynchronousMixin):
    """Each rank steps by itself, and the changes to each parameter are then combined."""

    has_shared_state = _is_synchronous = False

    def synchronize(self) -> None:
        """Does nothing, since gradients stay local."""

    def skip_synchronize(self) -> Any:
        if self._reducer.current_tracker() is not None:
            raise AssertionError(  # Horovod's class for it.
                "Adasum combines the steps themselves, so it cannot skip synchronizing. "
                "Call step() outside skip_synchronize()."
            )
        return super().skip_synchronize()

    def _before_scaler_step(self) -> Any:
        # The other ranks expect this one's step even after an overflow.
        return self._is_fused or self._reducer.current_tracker() is not None

    def _take_step(self, step: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if (tracker := self._reducer.current_tracker()) is None:
            return step(*args, **options)
        label, compressor = self._reducer.label, self._reducer.options.compressor
        self._reducer.drift.run(tracker, self)
        # One that was frozen after backward is still stepped.
        everything = parameters_of(self)
        places = [i for i, p in enumerate(everything) if p.requires_grad or p.grad is not None]
        parameters = [everything[place] for place in places]
        starts = [parameter.detach().clone() for parameter in parameters]
        loss = None if self._unscale() else step(*args, **options)
        with torch.no_grad():
            pairs = list(zip(parameters, starts, strict=True))
            packed = [compressor.compress(parameter - start) for parameter, start in pairs]
            purpose = f"{label} over the parameters {fingerprint(places)[0]:x}"
            changes = tracker.run("adasum", [change for change, _ in packed], purpose=purpose)
            for (parameter, start), change, (_, ctx) in zip(pairs, changes, packed, strict=True):
                parameter.copy_(start.add_(compressor.decompress(change, ctx)))
        return loss
