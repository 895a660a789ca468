"""How sure a median of rounds is."""

import math
import statistics
from collections.abc import Sequence

# With fewer, even rounds that all agree do so by chance one time in eight.
FEWEST_ROUNDS = 5


def interval(values: Sequence[float]) -> tuple[float, float]:
    """The narrowest pair of values that holds the true median nine times in ten.

    It assumes nothing of their distribution. With up to 7 values, it is the least and the greatest.
    """
    ordered, count = sorted(values), len(values)
    left_out, ways = 0, 1
    while (ways := ways + math.comb(count, left_out + 1)) * 20 <= 2**count:
        left_out += 1
    return ordered[left_out], ordered[-1 - left_out]


def spread(values: Sequence[float]) -> float | None:
    """Half of the interval's width, as a share of the median."""
    if len(values) < 2 or not (median := statistics.median(values)):
        return None
    low, high = interval(values)
    return (high - low) / 2 / abs(median)


def ratios_by_round(own: Sequence[float], other: Sequence[float]) -> list[float]:
    """Contenders take turns, so noise that lasts for a round cancels in these."""
    return [a / b for a, b in zip(own, other, strict=True)]
