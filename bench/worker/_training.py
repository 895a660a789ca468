"""The ranks of `--train`. All train the same model, and differ only in how they distribute it."""

import gc
import hashlib
from functools import cached_property, partial
from typing import Any

import torch

from kungfu.bench._control import ControlMessage
from kungfu.bench.worker._buffers import WrongResultError
from kungfu.bench.worker._kungfu import KungFuRank, join_kungfu
from kungfu.bench.worker._rank import BenchRank, keep_freed_memory, take_samples
from kungfu.bench.worker._torch import GlooRank, join_torch
from kungfu.bench.workload import TRAINED_BATCH, TRAINED_LAYERS, Case, Variant

# A share of how far training has moved a tensor. Beside the weights themselves, even a lost
# gradient would look like rounding.
_MOST_DEVIATION = 1e-3


class TrainingRank(BenchRank):
    def __init__(self, method: str) -> None:
        prepare_process()
        self._method = method
        # Training alone uses the job only for the barriers around a step.
        self._ddp_backend = backend = {"gloo": "gloo", "backend": "kungfu"}.get(method)
        super().__init__(partial(join_torch, backend) if backend else join_kungfu)
        versions = {"alone": f"PyTorch {torch.__version__}", "gloo": GlooRank.version}
        self.version = versions.get(method, KungFuRank.version)
        self._is_checker, self._all_batches = self.rank == 0, list(range(self.size))

    def build(self, width: int) -> ControlMessage:
        self._width = width
        self._own = own = MlpTrainer(width, [self.rank])
        if self._ddp_backend:
            own.model = torch.nn.parallel.DistributedDataParallel(own.model)
        elif self._method == "optimizer":
            from kungfu.torch import DistributedOptimizer

            own.optimizer = DistributedOptimizer(own.optimizer, own.model.named_parameters())
        gc.freeze()  # so that no later collection, such as the one at exit, walks through PyTorch
        return {}

    def measure(self, case: Case, variant: Variant, samples: int) -> ControlMessage:
        return take_samples(samples, self._own.step, self.barrier, self._own.load_batch)

    def digest(self) -> ControlMessage:
        digest = hashlib.sha256()
        for parameter in self._own.model.parameters():
            digest.update(parameter.detach().numpy())
        return {"digest": digest.hexdigest()}

    def replay(self, steps: int) -> ControlMessage:
        """Repeats some more of the job's steps alone, on all of its batches."""
        if not self._is_checker:
            return {}
        for _ in range(min(steps, self._own.steps - self._reference.steps)):
            self._reference.load_batch()
            self._reference.step()
        return {"steps_behind": self._own.steps - self._reference.steps}

    def compare(self) -> ControlMessage:
        if not self._is_checker:
            return {}
        worst, layers = 0.0, self._own.layers
        models = self._own.model, self._reference.model[layers], _make_model(self._width)[layers]
        tensors = zip(*(model.parameters() for model in models), strict=True)
        for index, (own, expected, initial) in enumerate(tensors):
            deviation = (own.dist(expected) / initial.dist(expected)).item()
            if not deviation <= _MOST_DEVIATION:  # or is NaN
                raise WrongResultError(
                    f"after {self._own.steps} steps, tensor {index} differs from one process's on "
                    f"the combined batches by {deviation:.2g} of how far it has moved, "
                    f"and rounding explains at most {_MOST_DEVIATION}"
                )
            worst = max(worst, deviation)
        return {"steps": self._own.steps, "deviation": worst}

    @cached_property
    def _reference(self) -> "MlpTrainer":
        return MlpTrainer(self._width, self._all_batches)


class MlpTrainer:
    """Trains on the batches of the given ranks."""

    layers = slice(None)  # those of the whole model that it holds

    def __init__(self, width: int, ranks: list[int]) -> None:
        self.model = _make_model(width)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.steps = 0
        self._draw = partial(torch.randn, 2, TRAINED_BATCH, width)
        self._generators = [torch.Generator().manual_seed(1 + rank) for rank in ranks]

    def load_batch(self) -> None:
        batches = [self._draw(generator=generator) for generator in self._generators]
        self._inputs, self._targets = torch.cat(batches, dim=1)

    def take_gradients(self) -> None:
        self.optimizer.zero_grad()
        torch.nn.functional.mse_loss(self.model(self._inputs), self._targets).backward()

    def step(self) -> None:
        self.take_gradients()
        self.optimizer.step()
        self.steps += 1


def prepare_process() -> None:
    torch.set_num_threads(1)
    keep_freed_memory()


def _make_model(width: int) -> Any:
    """An MLP with tanh, which unlike ReLU does not amplify differences in rounding."""
    torch.manual_seed(0)
    layers = []
    for _ in range(TRAINED_LAYERS):
        linear = torch.nn.Linear(width, width)
        # These keep the gradients from fading on their way to the first layers.
        torch.nn.init.normal_(linear.weight, std=width**-0.5)
        torch.nn.init.zeros_(linear.bias)
        layers += [linear, torch.nn.Tanh()]
    return torch.nn.Sequential(*layers)
