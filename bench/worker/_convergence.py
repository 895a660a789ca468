"""The ranks of `--convergence`. They train one model from the start for each contender in turn."""

import contextlib
import gc
from time import perf_counter
from typing import Any

import kungfu as kf
from kungfu.bench._control import ControlMessage
from kungfu.bench.worker._buffers import WrongResultError
from kungfu.bench.worker._kungfu import KungFuRank
from kungfu.bench.worker._language_model import LanguageTrainer, read_text
from kungfu.bench.worker._training import prepare_process
from kungfu.torch import optimizers


class ConvergenceRank(KungFuRank):
    def __init__(self) -> None:
        prepare_process()
        super().__init__()

    def build(self, wrapper: str, options: dict[str, Any], steps: int) -> ControlMessage:
        self._held_out, self._steps_left = read_text("held out"), steps
        self._trainer = trainer = LanguageTrainer(self.rank, steps)
        self._is_synchronous = wrapper == "Distributed"
        wrap = getattr(optimizers, f"{wrapper}Optimizer")
        wrap(trainer.optimizer, trainer.model.named_parameters(), **options)
        gc.freeze()
        gc.enable()
        return {
            "parameters": sum(x.numel() for x in trainer.model.parameters()),
            "tokens": trainer.tokens_per_step * steps * self.size,
        }

    def train(self, steps: int, interface: str) -> ControlMessage:
        optimizer, before = self._trainer.optimizer, self.count_sent(interface)["bytes"]
        self.barrier()
        started = perf_counter()
        for _ in range(steps):
            self._trainer.step()
        self._steps_left -= steps
        if not self._is_synchronous:
            # What is under way must not travel for free while the clock is stopped.
            optimizer.algorithm.state_dict()
            if not self._steps_left:
                optimizer.synchronize_weights()
        self.barrier()
        seconds = perf_counter() - started
        return {"seconds": seconds, "bytes": self.count_sent(interface)["bytes"] - before}

    def evaluate(self) -> ControlMessage:
        """The loss of the ranks' mean model, on this rank's share of the held-out text."""
        trainer = self._trainer
        with contextlib.nullcontext() if self._is_synchronous else trainer.optimizer.averaged():
            if not all(kf.consensus(x.detach()) for x in trainer.model.parameters()):
                raise WrongResultError("the ranks evaluate different models")
            return {"loss": trainer.loss_on(self._held_out, self.rank, self.size)}
