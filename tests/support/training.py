"""A small model, and training loops that run either as one rank or as one process for them all."""

import copy
from contextlib import nullcontext

import torch
from torch import nn

import kungfu as kf


class Heads(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 6), nn.Tanh())
        self.heads = nn.ModuleDict({name: nn.Linear(6, 3) for name in "ABC"})
        self.to(dtype)

    def forward(self, x, head="A"):
        return self.heads[head](self.body(x))


def batch(rank, number, like):
    random = torch.Generator().manual_seed(1000 * number + rank)
    return torch.randn(4, 8, generator=random).to(like).split([5, 3], dim=1)


def loss_of(model, rank, number, head="A"):
    x, y = batch(rank, number, next(model.parameters()))
    return (model(x, head) - y).square().mean()


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.05, weight_decay=0.1)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


class OneRank:
    def __init__(self, wrap):
        self.wrap, self.ranks = wrap, [kf.rank()]

    def mean(self, loss_of_rank):
        return loss_of_rank(self.ranks[0])

    def synchronize(self, optimizer):
        optimizer.synchronize()

    def skipping(self, optimizer):
        return optimizer.skip_synchronize()

    def on_own_gradients(self, optimizer):
        return optimizer.own_gradients()


class OneProcess:
    """The independent answer: plain torch on every rank's batch."""

    def __init__(self, divisor):
        self.ranks, self.divisor = range(kf.size()), divisor

    def wrap(self, optimizer, named_parameters=None):
        return optimizer

    def mean(self, loss_of_rank):
        return sum(map(loss_of_rank, self.ranks)) / self.divisor

    def synchronize(self, optimizer):
        pass

    def skipping(self, optimizer):
        return nullcontext()

    on_own_gradients = skipping


def compare(loop, wrap, *arguments, model=None, divisor=None, tolerance=1e-10):
    """Runs `loop(job, model, *arguments)` both ways. Returns the distributed run's model."""
    model = Heads() if model is None else model
    reference, untrained = copy.deepcopy(model), weights(model)
    result = loop(OneRank(wrap), model, *arguments)
    expected = loop(OneProcess(divisor or kf.size()), reference, *arguments)
    assert not torch.equal(weights(model), untrained)
    assert_trained_alike(model, reference, tolerance)
    torch.testing.assert_close(result, expected)
    return model


def weights(model):
    return torch.cat([parameter.detach().reshape(-1) for parameter in model.parameters()])


def assert_trained_alike(model, reference, tolerance=1e-10):
    assert kf.consensus(weights(model)), "the replicas differ"
    torch.testing.assert_close(weights(model), weights(reference), rtol=0, atol=tolerance)


def plain_loop(job, model, make=adamw, heads="A"):
    optimizer = job.wrap(make(model.parameters()), model.named_parameters())
    for step in range(5):
        optimizer.zero_grad()
        job.mean(lambda r, step=step: loss_of(model, r, step, heads[r % len(heads)])).backward()
        optimizer.step()
