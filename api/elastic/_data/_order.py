"""The order of an epoch, and which of its samples each rank gets in each step."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Order = NDArray[np.int64] | range


def epoch_order(length: int, shuffle: bool, seed: int, epoch: int) -> Order:
    """The indices in an epoch's order. Saved positions refer to it, so it must never change."""
    if not shuffle:
        return range(length)
    # NumPy promises RandomState's stream for ever, and Generator's for only one release.
    words = [(number >> shift) % 2**32 for number in (seed, epoch) for shift in (0, 32)]
    return np.random.RandomState(words).permutation(length)


@dataclass(frozen=True)
class EpochPlan:
    """The steps that are left of an epoch, for one rank of one membership."""

    seed: int
    epoch: int
    starts: range  # the position in `order` at which each step begins
    rank: int
    size: int
    micro_batch: int | None
    order: Order = field(compare=False)

    def share(self, start: int) -> list[int]:
        """This rank's samples in the step that begins at `start`."""
        share = self.order[start + self.rank : start + self.starts.step : self.size]
        return list(share) if isinstance(share, range) else share.tolist()

    def for_loader(self, start: int) -> list[list[int]]:
        """The parts, with a placeholder sample in an empty one: few loaders can load nothing."""
        return [part or [int(self.order[start])] for part in self.parts(start)]

    def parts(self, start: int) -> list[list[int]]:
        """The share, cut evenly into as many micro-batches as the step's largest share needs."""
        share = self.share(start)
        if self.micro_batch is None:
            return [share]
        count = -(-self.total(start) // (self.size * self.micro_batch))
        # Rounded up, so that only the last can be empty.
        bounds = (-(-number * len(share) // count) for number in range(count + 1))
        return [share[low:high] for low, high in pairwise(bounds)]

    def total(self, start: int) -> int:
        """The number of all ranks' samples in that step."""
        return min(self.starts.step, len(self.order) - start)

    def weight(self, start: int) -> float:
        """The factor on this rank's mean loss that makes the ranks' average the step's mean."""
        total = self.total(start)
        return len(range(self.rank, total, self.size)) * self.size / total
