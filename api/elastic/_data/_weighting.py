"""A sampler's `weight`: a zero that cancels NaN, and a check that the script uses it."""

import sys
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
    """Watches one step with uneven or several batches, for mean losses that lack their weight."""

    def __init__(self, is_uneven: bool) -> None:
        self.is_uneven = is_uneven
        # For each batch: its samples, the factors on its mean losses, and its losses.
        self._batches: list[tuple[int, list[float | None], list[float]]] = []

    def watch(self, context: ExitStack) -> None:
        dist = sys.modules.get("torch.distributed")
        if reducers or (dist and dist.is_available() and dist.is_initialized()):
            from kungfu.elastic._data._autograd import watching_mean_losses

            context.enter_context(watching_mean_losses(lambda: self._batches[-1][1:]))

    def begin_batch(self, samples: int) -> None:
        self._batches.append((samples, [], []))

    def finish(self, was_weight_read: bool) -> None:
        """Compares what the ranks saw, and raises if their means counted alike. All call it."""
        own = [
            (n, tuple(factors), tuple(losses)) for n, factors, losses in self._batches if factors
        ]
        ranks = join_world().all_gather_object([] if was_weight_read else own)
        sizes, factors, losses = ({x[part] for rank in ranks for x in rank} for part in range(3))
        # Equal losses are each over all ranks' samples, which the script has gathered.
        if len(factors) != 1 or not all(alike := factors.pop()) or len(losses) == 1:
            return
        if len(sizes) > 1:
            cause = f"had {min(sizes)} to {max(sizes)} samples, but their mean losses counted alike"
        elif max(map(len, ranks)) > 1 and 1 in alike and sizes != {1}:  # One's mean is its sum.
            cause = "were several on a rank, but each one's mean loss counted in full"
        else:
            return
        raise ValueError(
            f"The batches of this step {cause}, so the gradient is not that of the whole step. "
            "Multiply the loss by sampler.weight."
        )
