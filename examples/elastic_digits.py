"""Trains a digit classifier with PyTorch, while workers come and go.

    kungfu-run -np 2 -min-np 1 -max-np 4 python examples/elastic_digits.py

Meanwhile, run `kungfu-ctl resize 3` or kill a worker. The batch stays at 64 samples, so the result
is the same, to rounding. With --checkpoints, a job that is started again goes on where it was.
"""

import argparse
import os
import time

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import kungfu as kf
import kungfu.torch as kt


@kf.elastic.run
def train(state, loader, test, options):
    print(f"process {os.getpid()} is rank {kf.rank()} of {kf.size()}, from step {state.step}")
    model, optimizer, sampler = state.model, state.optimizer, state.sampler
    while sampler.epoch < options.epochs:
        for images, labels in sampler.steps(loader):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            (loss * sampler.weight).backward()
            optimizer.step()
            state.step += 1
            state.commit()
            time.sleep(options.pause)
        state.scheduler.step()
        if kf.rank() == 0:
            accuracy = (model(test[0]).argmax(1) == test[1]).float().mean()
            print(f"epoch {sampler.epoch}: test accuracy {accuracy:.1%}")
    state.commit(checkpoint=bool(options.checkpoints))


def main():
    parser = argparse.ArgumentParser(description="Trains a digit classifier on an elastic job.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--checkpoints", metavar="FOLDER", help="write to, and resume from, here")
    parser.add_argument(
        "--pause", type=float, default=0.1, help="seconds a step, to allow meddling"
    )
    options = parser.parse_args()

    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels))
    order = torch.randperm(len(digits))
    test, data = digits[order[:360]], TensorDataset(*digits[order[360:]])

    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    optimizer = kt.DistributedOptimizer(optimizer, model.named_parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    sampler = kf.elastic.Sampler(data, global_batch=64)
    state = kt.elastic.State(model, optimizer, scheduler=scheduler, sampler=sampler, step=0)
    if options.checkpoints:
        state.checkpoint_to(options.checkpoints, commits=20)
    train(state, DataLoader(data, batch_sampler=sampler), test, options)


if __name__ == "__main__":
    main()
