"""Shares a data set among the ranks without repeating a sample."""

import operator
from collections.abc import Iterator, Sized

import numpy as np
import torch

from kungfu import Group
from kungfu._core import check_group, resolve_group
from kungfu.torch._calls._tracker import tracker_of


class ShardSampler(torch.utils.data.Sampler):  # type: ignore[misc]
    """Gives each index to exactly one rank, so shares differ in length by up to one.

    For training, either `drop_last` makes them equal or `join()` must end each epoch.
    With `shuffle`, call `set_epoch` before each epoch.
    """

    def __init__(
        self,
        dataset: Sized,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        group: Group | None = None,
    ) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(f"a {type(dataset).__name__} has no length, so it cannot be sampled")
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        self.seed, self.epoch, self._group = operator.index(seed), 0, check_group(group)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = operator.index(epoch)

    def __iter__(self) -> Iterator[int]:
        share = self._positions()
        if not self.shuffle:
            return iter(share)
        if share:  # Compared later, since a rank may be iterating alone.
            tracker_of(self._group).shuffling = self.seed, len(self.dataset)
        random = np.random.default_rng([self.seed % 2**64, self.epoch % 2**64])
        order = random.permutation(len(self.dataset))
        return map(int, order[share.start : share.stop : share.step])

    def __len__(self) -> int:
        return len(self._positions())

    def _positions(self) -> range:
        # Interleaved, so that the ranks' k-th batches together are one process's k-th batch.
        group, count = resolve_group(self._group), len(self.dataset)
        if not group:
            return range(0)
        dropped = count % group.size() if self.drop_last else 0
        return range(group.rank(), count - dropped, group.size())
