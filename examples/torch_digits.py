"""Trains a small convolutional network on scikit-learn's digits, with PyTorch.

    kungfu-run -np 2 python examples/torch_digits.py

The ranks share each batch of 64, so their number should divide it.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import kungfu as kf
import kungfu.torch as kt

BATCH = 64


def load_data():
    images, labels = load_digits(return_X_y=True)
    images = torch.tensor(images, dtype=torch.float32).view(-1, 1, 8, 8) / 16
    digits = TensorDataset(images, torch.tensor(labels))
    return random_split(digits, [len(digits) - 360, 360], torch.Generator().manual_seed(0))


def make_model():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), kt.SyncBatchNorm(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), kt.SyncBatchNorm(32), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )


@torch.no_grad()
def accuracy(model, data):
    model.eval()
    right = seen = 0
    for images, labels in DataLoader(data, 256, sampler=kt.ShardSampler(data)):
        right += (model(images).argmax(1) == labels).sum().item()
        seen += len(labels)
    return kt.average_metrics(right / max(seen, 1), weight=seen)


def main():
    parser = argparse.ArgumentParser(description="Trains a digit classifier on every rank.")
    parser.add_argument("--epochs", type=int, default=6)
    epochs = parser.parse_args().epochs

    train, test = load_data()
    sampler = kt.ShardSampler(train, shuffle=True, drop_last=True)
    batches = DataLoader(train, max(BATCH // kf.size(), 1), sampler=sampler)

    torch.manual_seed(kf.rank())
    model = make_model()
    kt.broadcast_parameters(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    optimizer = kt.DistributedOptimizer(optimizer, model.named_parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(batches))

    for epoch in range(1, epochs + 1):
        sampler.set_epoch(epoch)
        model.train()
        for images, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            scheduler.step()
        score = accuracy(model, test)
        if kf.rank() == 0:
            print(f"epoch {epoch}: test accuracy {score:.1%}")

    identical = kf.consensus(nn.utils.parameters_to_vector(model.parameters()))
    if kf.rank() == 0:
        print(f"{kf.size()} ranks ended with {'identical' if identical else 'DIFFERENT'} weights")


if __name__ == "__main__":
    main()
