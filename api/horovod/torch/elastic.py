"""`hvd.elastic` for PyTorch."""

import operator
import random
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch

import kungfu
from kungfu._core import check_stamp
from kungfu.collective.arguments import check_count
from kungfu.elastic._data import epoch_order
from kungfu.horovod._elastic import ObjectState, State, run
from kungfu.torch.elastic import declare_per_rank

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]

# Format 2 counts in Horovod's order, and format 1 in that of `kungfu.elastic.Sampler`.
_VERSION = 2


class TorchState(ObjectState):
    """Keeps a model, its optimizer, and the other attributes that are named here."""

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(**declare_per_rank({"model": model, "optimizer": optimizer, **kwargs}))


class ElasticSampler(torch.utils.data.Sampler):  # type: ignore[misc]
    """Deals out the samples of the epoch that `record_batch` has not counted.

    So that all ranks make as many steps, the last is filled up with fewer repeats than there are
    ranks. `kungfu.elastic.Sampler` repeats none.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, operator.index(seed)
        self.epoch = self.processed_num = 0
        self._version, self._is_resuming = _VERSION, False
        self.reset()

    @property
    def rank(self) -> int:
        return kungfu.rank()

    @property
    def num_replicas(self) -> int:
        return kungfu.size()

    @property
    def remaining_indices(self) -> list[int]:
        """The samples of all ranks' coming passes."""
        return self._order()[self._start :]

    @property
    def num_samples(self) -> int:
        return max(0, -((self._start - self._length) // self.num_replicas))

    @property
    def total_size(self) -> int:
        return self.num_samples * self.num_replicas

    @property
    def indices(self) -> list[int]:
        """This rank's samples."""
        rest = self.remaining_indices
        return [rest[n % len(rest)] for n in range(self.rank, self.total_size, self.num_replicas)]

    @property
    def processed_indices(self) -> set[int]:
        """Empty, as in Horovod, which counts in `processed_num`."""
        return set()

    def set_epoch(self, epoch: int) -> None:
        """Starts the epoch afresh, unless the script is on its way back into it after a change."""
        if check_count(epoch, "epoch", 0) != self.epoch or not self._is_resuming:
            self.epoch, self.processed_num, self._version = int(epoch), 0, _VERSION
            self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Counts a step in which each rank took `batch_size` samples."""
        self.processed_num += check_count(batch_size, "batch_size", 0) * self.num_replicas

    def reset(self) -> None:
        """Leaves the samples that have been counted so far out of the coming passes."""
        self._start, self._length = self.processed_num, len(self.dataset)

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self.epoch, "processed_num": self.processed_num}
        return {"kind": "ElasticSampler", "version": self._version, **place}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        version = state_dict.get("version", _VERSION)  # Horovod's own has none.
        if version != _VERSION:
            check_stamp(state_dict, "ElasticSampler")
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self._version = version if self.processed_num else _VERSION
        self._on_new_membership()

    def __iter__(self) -> Iterator[int]:
        self._is_resuming = False
        return iter(self.indices)

    def __len__(self) -> int:
        return self.num_samples

    def _order(self) -> list[int]:
        if self._version == 1:
            return list(map(int, epoch_order(self._length, self.shuffle, self.seed, self.epoch)))
        order = list(range(self._length))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        return order

    def _on_new_membership(self) -> None:
        self.reset()
        self._is_resuming = True
