"""Trains the network of digits.py with each of the distributed optimizers, and compares them.

    kungfu-run -np 4 python examples/torch_optimizers.py
    kungfu-run -np 4 python examples/torch_optimizers.py pair-averaging local-sgd

Each rank sees only its own share of an epoch. The ranks' models are averaged once, at the end.
"""

import argparse
from functools import partial

import torch
from torch import nn

import kungfu as kf
import kungfu.torch as kt
from kungfu.torch import optimizers

BATCH, HIDDEN, LEARNING_RATE = 256, 64, 0.3
WRAPPERS = {
    "synchronous-sgd": kt.DistributedOptimizer,
    "model-averaging": optimizers.SynchronousAveragingOptimizer,
    "adaptive-sgd": partial(optimizers.AdaptiveSGDOptimizer, change_step=50),
    "local-sgd": partial(optimizers.LocalSGDOptimizer, period=8),
    "pair-averaging": optimizers.PairAveragingOptimizer,
    "gradient-push": optimizers.StochasticGradientPushOptimizer,
    "gradient-push-overlap": partial(optimizers.StochasticGradientPushOptimizer, overlap=1),
    "gradient-push-hosts": partial(optimizers.StochasticGradientPushOptimizer, within_hosts=True),
    "d-psgd": optimizers.DecentralizedSGDOptimizer,
}


def load_data():
    from sklearn.datasets import load_digits  # Here, since only rank 0 needs it.

    return load_digits(return_X_y=True)


def train(wrap, images, labels, epochs, seed):
    torch.manual_seed(seed)  # The same on every rank, so that all start from one model.
    model = nn.Sequential(nn.Linear(64, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE, momentum=0.9)
    optimizer = wrap(optimizer, model.named_parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).tensor_split(len(labels) // BATCH):
            share = batch[kf.rank() :: kf.size()]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[share]), labels[share]).backward()
            optimizer.step()
        scheduler.step()
    if wrap is not kt.DistributedOptimizer:
        optimizer.synchronize_weights(model)
    return model


def main():
    parser = argparse.ArgumentParser(description="Compares the optimizers on a digit classifier.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(WRAPPERS)}")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.names) - set(WRAPPERS):
        parser.error(f"{unknown.pop()!r} is not one of {', '.join(WRAPPERS)}")

    images, labels = kf.broadcast_object(load_data() if kf.rank() == 0 else None)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    test, rest = order.tensor_split([360])
    for name in options.names or WRAPPERS:
        model = train(WRAPPERS[name], images[rest], labels[rest], options.epochs, options.seed)
        if kf.rank() == 0:
            accuracy = (model(images[test]).argmax(1) == labels[test]).float().mean()
            print(f"{name:22} test accuracy {accuracy:.2%}")


if __name__ == "__main__":
    main()
