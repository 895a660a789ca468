"""The ranks of `--train --straggler`. Each holds one model for every contender."""

import gc
import math
from time import perf_counter, sleep

import torch

from kungfu.bench._channel import Message
from kungfu.bench._worker._buffers import WrongResultError
from kungfu.bench._worker._kungfu import KungFuAdapter
from kungfu.bench._worker._rank import Rank
from kungfu.bench._worker._training import _keep_freed_memory, _Trainer
from kungfu.torch import DistributedOptimizer, optimizers


class StragglerRank(Rank):
    def __init__(self) -> None:
        torch.set_num_threads(1)
        _keep_freed_memory()
        self._trainers: dict[str, _Trainer] = {}
        super().__init__(KungFuAdapter())

    def build(self, way: str, width: int, period: int, device_seconds: float) -> Message:
        self._device_seconds = device_seconds
        self._trainers[way] = trainer = _Trainer(width, [self.adapter.rank])
        if way == "synchronous":
            DistributedOptimizer(trainer.optimizer, trainer.model.named_parameters())
        elif way == "local":
            optimizers.LocalSGDOptimizer(trainer.optimizer, period=period)
        elif way == "push":
            optimizers.StochasticGradientPushOptimizer(trainer.optimizer, overlap=1)
        elif way == "pairs":
            optimizers.PairAveragingOptimizer(trainer.optimizer)
        gc.freeze()
        gc.enable()
        return {}

    def train(self, way: str, steps: int, slowdown: int) -> Message:
        trainer, runs_free = self._trainers[way], way in ("alone", "pairs")
        if self.adapter.rank < self.adapter.size - 1:
            slowdown = 1
        if runs_free:  # The straggler then works for as long as the others do.
            steps = math.ceil(steps / slowdown)
        exchanges = trainer.optimizer.algorithm.exchanges if way == "pairs" else 0
        self.adapter.barrier()
        started = perf_counter()
        for _ in range(steps):
            self._step(trainer, slowdown)
        if not runs_free:  # A lead of a few steps would count for nothing in a long run.
            self.adapter.barrier()
        reply: Message = {"rate": steps / (perf_counter() - started)}
        self.adapter.barrier()
        if not all(parameter.isfinite().all() for parameter in trainer.model.parameters()):
            raise WrongResultError("the weights are not finite")
        if way == "pairs":
            exchanges = trainer.optimizer.algorithm.exchanges - exchanges
            reply["exchanges_per_step"] = exchanges / steps
        return reply

    def _step(self, trainer: _Trainer, slowdown: int) -> None:
        started = perf_counter()
        trainer.load_batch()
        sleep(self._device_seconds)
        trainer.take_gradients()
        sleep((slowdown - 1) * (perf_counter() - started))
        trainer.optimizer.step()
