"""The two ranks of `--train --pipeline`. Each trains one half of the model's layers."""

import gc

import torch
from torch.distributed import pipelining

from kungfu.bench._control import ControlMessage
from kungfu.bench.worker._training import MlpTrainer, TrainingRank
from kungfu.bench.workload import MICROBATCHES


class PipelineRank(TrainingRank):
    def __init__(self, method: str, schedule: str) -> None:
        super().__init__(method)
        self._schedule = schedule
        # No rank has the whole model, so each checks its own stage.
        self._is_checker, self._all_batches = True, list(range(MICROBATCHES))

    def build(self, width: int) -> ControlMessage:
        self._width = width
        self._own = _StageTrainer(width, self.rank, self._schedule)
        gc.freeze()
        return {}


class _StageTrainer(MlpTrainer):
    def __init__(self, width: int, rank: int, schedule: str) -> None:
        super().__init__(width, list(range(MICROBATCHES)))
        self._is_first, half = rank == 0, len(self.model) // 2
        self.layers = slice(half) if self._is_first else slice(half, None)
        self.model = self.model[self.layers]
        self.optimizer.param_groups[0]["params"] = list(self.model.parameters())
        stage = pipelining.PipelineStage(self.model, rank, 2, torch.device("cpu"))
        self._schedule = getattr(pipelining, f"Schedule{schedule}")(
            stage, MICROBATCHES, loss_fn=torch.nn.functional.mse_loss, scale_grads=True
        )

    def take_gradients(self) -> None:
        self.optimizer.zero_grad()
        if self._is_first:
            self._schedule.step(self._inputs)
        else:
            self._schedule.step(target=self._targets)
