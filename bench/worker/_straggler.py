"""The ranks of `--train --straggler`. Each holds one model for every contender."""

import gc
import math
from time import perf_counter, sleep

from kungfu.bench._control import ControlMessage
from kungfu.bench.worker._buffers import WrongResultError
from kungfu.bench.worker._kungfu import KungFuRank
from kungfu.bench.worker._training import MlpTrainer, prepare_process
from kungfu.torch import DistributedOptimizer, optimizers


class StragglerRank(KungFuRank):
    def __init__(self) -> None:
        prepare_process()
        self._trainers: dict[str, MlpTrainer] = {}
        super().__init__()

    def build(self, method: str, width: int, period: int, device_seconds: float) -> ControlMessage:
        self._device_seconds = device_seconds
        self._trainers[method] = trainer = MlpTrainer(width, [self.rank])
        if method == "synchronous":
            DistributedOptimizer(trainer.optimizer, trainer.model.named_parameters())
        elif method == "local":
            optimizers.LocalSGDOptimizer(trainer.optimizer, period=period)
        elif method == "push":
            optimizers.StochasticGradientPushOptimizer(trainer.optimizer, overlap=1)
        elif method == "pairs":
            optimizers.PairAveragingOptimizer(trainer.optimizer)
        gc.freeze()
        gc.enable()
        return {}

    def train(self, method: str, steps: int, slowdown: int) -> ControlMessage:
        trainer, is_unsynchronised = self._trainers[method], method in ("alone", "pairs")
        if self.rank < self.size - 1:
            slowdown = 1
        if is_unsynchronised:  # The straggler then works for as long as the others do.
            steps = math.ceil(steps / slowdown)
        exchanges = trainer.optimizer.algorithm.exchanges if method == "pairs" else 0
        self.barrier()
        started = perf_counter()
        for _ in range(steps):
            self._step(trainer, slowdown)
        if not is_unsynchronised:  # A lead of a few steps would count for nothing in a long run.
            self.barrier()
        reply: ControlMessage = {"rate": steps / (perf_counter() - started)}
        self.barrier()
        if not all(parameter.isfinite().all() for parameter in trainer.model.parameters()):
            raise WrongResultError("the weights are not finite")
        if method == "pairs":
            exchanges = trainer.optimizer.algorithm.exchanges - exchanges
            reply["exchanges_per_step"] = exchanges / steps
        return reply

    def _step(self, trainer: MlpTrainer, slowdown: int) -> None:
        started = perf_counter()
        trainer.load_batch()
        sleep(self._device_seconds)
        trainer.take_gradients()
        sleep((slowdown - 1) * (perf_counter() - started))
        trainer.optimizer.step()
