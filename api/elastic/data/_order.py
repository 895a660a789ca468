"""The order of an epoch. Saved positions refer to it, so it must never change."""

import numpy as np
from numpy.typing import NDArray

Order = NDArray[np.int64] | range


def epoch_order(length: int, shuffle: bool, seed: int, epoch: int) -> Order:
    if not shuffle:
        return range(length)
    # NumPy promises RandomState's stream for ever, and Generator's for only one release.
    words = [(number >> shift) % 2**32 for number in (seed, epoch) for shift in (0, 32)]
    return np.random.RandomState(words).permutation(length)
