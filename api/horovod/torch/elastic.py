"""`hvd.elastic` for PyTorch."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch

import kungfu
from kungfu.elastic._checks import check_format, check_integer
from kungfu.elastic._order import epoch_order
from kungfu.horovod._elastic import ObjectState, State, run
from kungfu.torch.elastic import _prepare

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]


class TorchState(ObjectState):
    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(**_prepare({"model": model, "optimizer": optimizer, **kwargs}))


class ElasticSampler(torch.utils.data.Sampler):  # type: ignore[misc]
    """Deals out the samples of the epoch that `record_batch` has not counted.

    So that all ranks make as many steps, the last is filled up with fewer repeats than there are
    ranks. `kungfu.elastic.Sampler` repeats none.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, check_integer(seed, "seed", 0)
        self.epoch = self.processed_num = 0
        self._start = 0  # of the present pass, whose length must not change as it goes
        self._is_resuming = False

    @property
    def rank(self) -> int:
        return kungfu.rank()

    @property
    def num_replicas(self) -> int:
        return kungfu.size()

    def set_epoch(self, epoch: int) -> None:
        """Starts the epoch afresh, unless the script is on its way back into it after a change."""
        if check_integer(epoch, "epoch", 0) != self.epoch or not self._is_resuming:
            self.epoch, self.processed_num, self._start = int(epoch), 0, 0

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Counts a step in which each rank took `batch_size` samples."""
        count = check_integer(batch_size, "batch_size", 0) * self.num_replicas
        self.processed_num = min(self.processed_num + count, len(self.dataset))

    def reset(self) -> None:
        self._start = self.processed_num

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self.epoch, "processed_num": self.processed_num}
        return {"kind": "ElasticSampler", "version": 1, **place}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "version" in state_dict:  # Horovod's own has none.
            check_format(state_dict, "ElasticSampler")
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self._on_new_membership()

    def __iter__(self) -> Iterator[int]:
        self.reset()
        self._is_resuming = False
        order = epoch_order(len(self.dataset), self.shuffle, self.seed, self.epoch)
        rest, size = order[self._start :], self.num_replicas
        return (int(rest[place % len(rest)]) for place in range(self.rank, len(self) * size, size))

    def __len__(self) -> int:
        return max(0, -((self._start - len(self.dataset)) // self.num_replicas))

    def _on_new_membership(self) -> None:
        self.reset()
        self._is_resuming = True
