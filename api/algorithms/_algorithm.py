"""The algorithms' base class: two hooks around a rank's own optimizer step, on flat arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kungfu._core import Flat, Group, Replica, calls_for, check_flat, check_stamp
from kungfu.collective import MismatchError
from kungfu.collective.arguments import check_count
from kungfu.monitors import GradientVariance


class Algorithm(Replica):
    """A way for many ranks to train one model.

    Call `before_step`, apply the gradients to the weights, then call `after_step`. The hooks change
    their arrays in place. The `needs_` attributes say which arrays the coming step uses. For the
    others, None may be passed. Whoever reads them before the hooks must first call `prepare`.
    """

    monitors: Sequence[Any] = ()
    frozen: Sequence[slice] = ()  # The parts of the weights that the caller trains no longer.
    _saved = ("step",)
    _compared: tuple[str, ...] = ()  # The settings that must be the same on all ranks.

    def __init__(self, *, group: Group | None = None) -> None:
        super().__init__("algorithm", group)
        self.step = 0  # The number of steps completed.
        self._parameters = ""  # Words for the checksum from `describe_parameters`.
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

    @property
    def takes_gpu_tensors(self) -> bool:
        """Whether its flat arrays may be CUDA tensors. A user's subclass expects NumPy's."""
        return False

    def span_after(self, size: int) -> slice:
        """The part of `size` weights that the coming `after_step` uses. The rest may be stale."""
        return slice(0, size)

    def describe_parameters(self, sizes: list[int], checksum: str = "") -> None:
        """Takes the sizes of the tensors in the flat arrays, and a checksum that ranks compare."""
        self._parameters = checksum and f" over the parameters {checksum}"
        for monitor in self.monitors:
            if isinstance(monitor, GradientVariance):
                monitor.sizes = sizes

    def calls_in(self, group: Group, what: str = "a step") -> Group:
        """The group's collectives, which match only the same algorithm's on other ranks."""
        return calls_for(group, f"{what} of {self._identity.name(group)}{self._parameters}")

    def drop_exchanges(self) -> None:
        """Drops the exchanges that are under way, because the weights have been replaced."""

    def before_step(self, weights: Flat | None, gradients: Flat | None = None) -> None:
        """Runs once the gradients have been taken at `weights`, before they are applied."""
        group = self.prepare()
        if self.needs_gradients:
            gradients = self._check(gradients, "gradients")
        if self.needs_weights_before:
            self._update_before(group, self._check(weights, "weights"))
        if self.needs_gradients and gradients is not None:
            self._reduce_gradients(group, gradients)

    def after_step(self, weights: Flat | None) -> None:
        group = self.prepare()
        if self.needs_weights_after:
            self._update_after(group, self._check(weights, "weights"))
        self.step += 1

    def average(self, weights: Flat) -> Flat:
        """The mean of all ranks' models, as a new array. Every rank must call it."""
        self._check(weights, "weights", writable=False)
        mean: Flat = self.calls_in(self.prepare(), "the mean").all_reduce(weights, op="avg")
        return mean

    def synchronize(self, weights: Flat) -> None:
        """Replaces every rank's weights with `average(weights)`. Training may go on."""
        self._check(weights, "weights")[:] = self.average(weights)
        self.drop_exchanges()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes any rank's state, from a job of any size."""
        check_stamp(state, type(self).__name__)
        self.step = check_count(state["step"], "the state's step", 0)
        self.drop_exchanges()

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._compared}

    def _start_in(self, group: Group) -> None:
        """Compares settings and step counts, at the first step and the first after each resize."""
        settings = ", ".join(f"{key}={value!r}" for key, value in self._settings().items())
        own = f"{type(self).__name__}({settings}){self._parameters}"
        calls = calls_for(group, f"the start of {self._identity.name(group)}")
        if not calls.consensus(own):
            raise MismatchError(
                f"The ranks do not all run the same algorithm: rank {group.rank()} has {own}. "
                "Every rank must pass the same settings, and train the same parameters."
            )
        self.step = int(calls.all_reduce(np.array([self.step]), op="max")[0])

    def _update_before(self, group: Group, weights: Flat) -> None:
        raise NotImplementedError

    def _reduce_gradients(self, group: Group, gradients: Flat) -> None:
        self.calls_in(group, "the gradients").all_reduce(gradients, op="avg", out=gradients)

    def _update_after(self, group: Group, weights: Flat) -> None:
        raise NotImplementedError

    def _check(self, array: Any, what: str, *, writable: bool = True) -> Any:
        if self.takes_gpu_tensors and getattr(array, "is_cuda", False):
            return array
        return check_flat(array, what, writable=writable)

    def _scratch_like(self, array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array.new_empty(array.shape)  # Torch keeps freed memory itself.
        scratch = self._scratch
        if scratch is None or (scratch.shape, scratch.dtype) != (array.shape, array.dtype):
            scratch = self._scratch = np.empty(array.shape, array.dtype)
        return scratch
