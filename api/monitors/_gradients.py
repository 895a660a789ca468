"""Statistics of the gradients. g is one rank's gradient, and ḡ is the mean over the ranks."""

import math
from collections.abc import Iterable

import numpy as np

from kungfu._core import Flat, Group, Replica, check_flat
from kungfu.collective.arguments import check_count, check_number


class GradientMonitor(Replica):
    """Measures a statistic every `interval` steps. `value` is the latest, on every rank alike."""

    _saved: tuple[str, ...] = "step", "value"

    def __init__(self, interval: int, group: Group | None) -> None:
        super().__init__("monitor", group)
        self.interval = check_count(interval, "interval")
        self.step = 0
        self.value: float | None = None
        self.is_fresh = False  # Whether the last `update` measured.

    def is_due(self) -> bool:
        """Whether the next `update` will read its arrays. All ranks must ask, or none."""
        self.prepare()
        return self.step % self.interval == 0

    def update(self, local: Flat, mean: Flat) -> float | None:
        """Takes a step's gradients, on every rank. Returns the new value, if there is one."""
        value = None
        if self.is_due():
            check_flat(local, "local", writable=False)
            if check_flat(mean, "mean", writable=False).size != local.size:
                raise ValueError(f"local has {local.size} elements, but mean has {mean.size}")
            # Loss scaling makes gradients overflow now and then. Such a step is left out.
            with np.errstate(over="ignore", invalid="ignore"):
                value = self._measure(self._calls(self.prepare()), local, mean)
        self.step += 1
        self.is_fresh = value is not None
        if value is not None:
            self.value = value
        return value

    def _start_in(self, group: Group) -> None:
        self._adopt_newest(group, self.step)

    def _measure(self, group: Group, local: Flat, mean: Flat) -> float | None:
        raise NotImplementedError


def noise_terms(
    batch_small: float, batch_big: float, small_norm_squared: float, big_norm_squared: float
) -> tuple[float, float]:
    """Unbiased estimates of G and S, from E‖gradient of a batch of b‖² = G + S / b.

    G is the true gradient's squared norm, and S the summed variance of one sample's gradient.
    """
    signal = batch_big * big_norm_squared - batch_small * small_norm_squared
    noise = small_norm_squared - big_norm_squared
    return signal / (batch_big - batch_small), noise / (1 / batch_small - 1 / batch_big)


class GradientNoiseScale(GradientMonitor):
    """S / G: the global batch size beyond which a larger one gains little. Needs two ranks.

    `batch_size` is this rank's. S and G are moving averages, which keep `alpha` of their old value.
    """

    _saved = "step", "value", "terms"

    def __init__(
        self, batch_size: int, *, interval: int = 1, alpha: float = 0.9, group: Group | None = None
    ) -> None:
        super().__init__(interval, group)
        self.batch_size = batch_size
        self.alpha = check_number(alpha, "alpha", 0, 1)
        self.terms: tuple[float, float] | None = None  # The averages of G and S.

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self._batch_size = check_count(size, "batch_size")

    def _measure(self, group: Group, local: Flat, mean: Flat) -> float | None:
        if (n := group.size()) == 1:
            return None
        # Averaging ‖g‖² makes the estimate less noisy. Averaging 1/b allows uneven batches.
        own = np.array([local @ local, mean @ mean, 1 / self.batch_size])
        small, big, inverse = group.all_reduce(own, op="avg").tolist()
        if not math.isfinite(small + big):
            return None
        signal, noise = noise_terms(1 / inverse, n / inverse, small, big)
        if self.terms is not None:
            signal += self.alpha * (self.terms[0] - signal)
            noise += self.alpha * (self.terms[1] - noise)
        self.terms = signal, noise
        if noise <= 0:
            return 0.0
        return noise / signal if signal > 0 else math.inf


class GradientVariance(GradientMonitor):
    """The norm of the variance of g among the ranks. With `sizes`, the sum of each tensor's."""

    def __init__(
        self, *, interval: int = 1, sizes: Iterable[int] | None = None, group: Group | None = None
    ) -> None:
        super().__init__(interval, group)
        self.sizes = None if sizes is None else [check_count(size, "a size", 0) for size in sizes]

    def _measure(self, group: Group, local: Flat, mean: Flat) -> float | None:
        sizes = [local.size] if self.sizes is None else list(self.sizes)
        if sum(sizes) != local.size:
            raise ValueError(f"sizes add up to {sum(sizes)}, but there are {local.size} gradients")
        # Equal to mean(g²) - ḡ², which rounding can make negative.
        variance = local - mean
        variance *= variance
        group.all_reduce(variance, op="avg", out=variance)
        parts = np.split(variance, np.cumsum(sizes)[:-1])
        # In float64, since the square of a small variance is too small for a float32.
        total = sum(math.sqrt(np.einsum("i,i", part, part, dtype=np.float64)) for part in parts)
        return total if math.isfinite(total) else None
