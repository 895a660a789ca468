"""A sampler's `weight`: a zero that cancels NaN, and a check that the script uses it."""

from contextlib import ExitStack
from typing import Any

import numpy as np

from kungfu._core import join_world
from kungfu._frameworks._torch_optimizers import reducers


class _ZeroWeight(float):
    """The weight of an empty share. Times NumPy's NaN for a mean of no rows, it still gives 0."""

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, np.ndarray | np.generic):
            return np.multiply(self, other)
        return self if isinstance(other, int | float) else NotImplemented

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self if isinstance(other, int | float) else 0.0 / other

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        is_product = ufunc is np.multiply
        plain = (0.0 if x is self else np.zeros_like(x) if is_product else x for x in inputs)
        return getattr(ufunc, method)(*plain, **options)


ZERO_WEIGHT = _ZeroWeight()


class WeightingCheck:
    """Watches one step with uneven shares, for mean losses that count the same on all ranks."""

    def __init__(self, context: ExitStack, is_needed: bool) -> None:
        self._factors: list[float | None] = []
        self._losses: list[float] = []
        if is_needed and reducers:
            from kungfu.elastic._data._autograd import MeanLossMode, eagerly

            context.enter_context(eagerly())
            context.enter_context(MeanLossMode(self._factors, self._losses))

    def finish(self, share: int, was_weight_read: bool) -> None:
        """Compares what the ranks saw, and raises if their means counted alike. All call it."""
        own = share, () if was_weight_read else tuple(self._factors), tuple(self._losses)
        ranks = [each for each in join_world().all_gather_object(own) if each[1]]
        shares, factors, losses = ({each[part] for each in ranks} for part in range(3))
        # Equal losses are each over all ranks' samples, which the script has gathered.
        if len(shares) > 1 and len(factors) == 1 and all(factors.pop()) and len(losses) > 1:
            raise ValueError(
                f"The ranks had {min(shares)} to {max(shares)} samples in this step, but their "
                "mean losses counted alike, so the gradient is not that of the whole step. "
                "Multiply the loss by sampler.weight."
            )
