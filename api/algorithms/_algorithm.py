"""What every algorithm is: two hooks around a rank's own optimizer step, on flat arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kungfu._core._checks import Flat, check_count, check_flat, check_stamp, stamp
from kungfu._core._following import check_group, resolve
from kungfu._core._group import Group
from kungfu._core._pairing import Identity, calls_for
from kungfu.collective import MismatchError


class Algorithm:
    """Call `before_step`, apply the gradients to the weights, then call `after_step`.

    The hooks change their arrays in place. The three `needs_` attributes say which arrays the
    coming step uses. For the others, None may be passed.
    """

    def __init__(self, *, group: Group | None = None) -> None:
        self.step = 0  # The number of steps completed.
        self._chosen_group = check_group(group)
        self._group: Group | None = None
        self._identity = Identity("algorithm")
        self._contents = ""  # A front end's checksum of what the flat arrays hold, and where.
        self._scratch: Flat | None = None

    @property
    def needs_gradients(self) -> bool:
        return False

    @property
    def needs_weights_before(self) -> bool:
        return False

    @property
    def needs_weights_after(self) -> bool:
        return False

    @property
    def needs_same_optimizer_state(self) -> bool:
        """Whether all ranks must take rank 0's momentum and the like, before the coming step."""
        return False

    def prepare(self) -> Group:
        """Adapts to a resize. The hooks call it; so must whoever reads `needs_` before them."""
        group = resolve(self._chosen_group)
        if group is not self._group:
            self._enter(group)
            self._group = group
        return group

    def before_step(self, weights: Flat | None, gradients: Flat | None = None) -> None:
        """The gradients have been taken at `weights`, and are about to be applied."""
        group = self.prepare()
        if self.needs_gradients:
            gradients = check_flat(gradients, "gradients")
        if self.needs_weights_before:
            self._before(group, check_flat(weights, "weights"))
        if self.needs_gradients and gradients is not None:
            self._combine(group, gradients)

    def after_step(self, weights: Flat | None) -> None:
        group = self.prepare()
        if self.needs_weights_after:
            self._after(group, check_flat(weights, "weights"))
        self.step += 1

    def average(self, weights: Flat) -> Flat:
        """The mean of all ranks' models, as a new array. Every rank must call it."""
        check_flat(weights, "weights", writable=False)
        mean: Flat = self._calls(self.prepare(), "the mean").all_reduce(weights, op="avg")
        return mean

    def synchronize(self, weights: Flat) -> None:
        """Replaces every rank's weights with `average(weights)`. Training may go on."""
        check_flat(weights, "weights")[:] = self.average(weights)
        self._forget()

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, without the weights. Other ranks need not call it."""
        return stamp(self, step=self.step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes any rank's state, from a job of any size."""
        check_stamp(self, state)
        self.step = check_count(state["step"], "the state's step", 0)
        self._forget()

    def _settings(self) -> dict[str, Any]:
        """What must be the same on all ranks."""
        return {}

    def _enter(self, group: Group) -> None:
        """Runs at the first step, and at the first after each resize, when joiners have theirs."""
        settings = ", ".join(f"{key}={value!r}" for key, value in self._settings().items())
        own = f"{type(self).__name__}({settings})"
        if self._contents:
            own += f" over the parameters {self._contents}"
        calls = calls_for(group, f"the start of {self._identity.name(group)}")
        if not calls.consensus(own):
            raise MismatchError(
                f"The ranks do not all run the same algorithm: rank {group.rank()} has {own}. "
                "Every rank must pass the same settings, and train the same parameters."
            )
        self.step = int(calls.all_reduce(np.array([self.step]), op="max")[0])

    def _calls(self, group: Group, what: str = "a step") -> Group:
        contents = self._contents and f" over the parameters {self._contents}"
        return calls_for(group, f"{what} of {self._identity.name(group)}{contents}")

    def _before(self, group: Group, weights: Flat) -> None:
        raise NotImplementedError

    def _combine(self, group: Group, gradients: Flat) -> None:
        self._calls(group, "the gradients").all_reduce(gradients, op="avg", out=gradients)

    def _after(self, group: Group, weights: Flat) -> None:
        raise NotImplementedError

    def _forget(self) -> None:
        """The weights have been replaced, so exchanges that are under way no longer apply."""

    def _scratch_like(self, array: Flat) -> Flat:
        scratch = self._scratch
        if scratch is None or (scratch.shape, scratch.dtype) != (array.shape, array.dtype):
            scratch = self._scratch = np.empty(array.shape, array.dtype)
        return scratch
