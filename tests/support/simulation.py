"""The algorithms' equations in one process. Row r of a matrix is rank r's model."""

import math

import numpy as np

RATE, STEPS, WIDTH = 0.1, 9, 5


def start(n):
    return np.random.default_rng(0).normal(size=(n, WIDTH))


def gradients(models, step):
    """Depends on the rank, the step and the point at which it is taken."""
    return np.sin(models) + np.random.default_rng(step).normal(size=models.shape)


def own_gradient(weights, step, rank, n):
    return gradients(np.tile(weights, (n, 1)), step)[rank]


def synchronous(n):
    w = start(n)
    for step in range(STEPS):
        w = w - RATE * gradients(w, step).mean(0)
    return w


def adaptive(n, alpha, change_step=STEPS):
    w = start(n)
    for step in range(STEPS):
        g = gradients(w, step)
        if step < change_step:
            w = (1 - alpha) * w + alpha * w.mean(0) - RATE * g
        else:
            w = np.tile(w[0] - RATE * g.mean(0), (n, 1))
    return w


def local(n, period):
    w = start(n)
    for step in range(STEPS):
        w = w - RATE * gradients(w, step)
        if step % period == period - 1:
            w = np.tile(w.mean(0), (n, 1))
    return w


def scripted_peer(rank, step, n):
    return None if step == 0 else (rank + 1 + step % (n - 1)) % n


def pairs(n):
    """In each step the ranks take turns, so a later one sees what an earlier one has saved."""
    w = start(n)
    for step in range(STEPS):
        for rank in range(n):
            g = gradients(w, step)[rank]
            if (peer := scripted_peer(rank, step, n)) is not None:
                w[rank] = (w[rank] + w[peer]) / 2
            w[rank] -= RATE * g
    return w


def push_sum(hosts, offsets, overlap=0):
    """`hosts` gives the node of each rank. Step t sends to `offsets[t]`, going round.

    Returns the ranks' models, and the mean that counts what is in transit.
    """
    n, nodes = len(hosts), max(hosts) + 1
    members = np.eye(nodes)[hosts]
    z, w, in_transit = start(n), np.ones((n, 1)), {}
    for step in range(STEPS):
        held = members.T @ np.hstack([w * z - RATE * gradients(z, step), w])
        if overlap:
            held += in_transit.pop(step, 0)
        to = offsets[step % len(offsets)]
        held /= len(to) + 1
        in_transit[step + overlap] = sum(np.roll(held, offset, axis=0) for offset in to)
        held = members @ ((held + in_transit.pop(step, 0)) / members.sum(0)[:, None])
        z, w = held[:, :-1] / held[:, -1:], held[:, -1:]
    total = held.sum(0) + sum(each.sum(0) for each in in_transit.values())
    assert math.isclose(total[-1], n)
    return z, total[:-1] / n


class Diloco:
    """`starts` gives, by the number of steps into a period, the columns whose exchange begins."""

    def __init__(self, n, period, starts, overlap=0):
        self.period, self.starts, self.overlap, self.open = period, starts, overlap, None
        self.z, self.m = start(n).mean(0), np.zeros(WIDTH)
        self.w = start(n)

    def run(self, steps):
        for step in steps:
            self.w = (self.w if step else self.z) - RATE * gradients(self.w, step)
            if columns := self.starts.get(step % self.period + 1):
                sent = self.w[:, columns]
                self.open = step + self.overlap, columns, sent, self.z[columns] - sent.mean(0)
            if self.open and self.open[0] == step:
                _, columns, sent, change = self.open
                self.m[columns] = 0.9 * self.m[columns] + change
                self.z[columns] -= 0.7 * (change + 0.9 * self.m[columns])
                self.w[:, columns] += self.z[columns] - sent
        return self.w

    def keep(self, ranks):
        """Goes on with these ranks' weights, and their parts of an open exchange."""
        self.w = self.w[ranks]
        due, columns, sent, change = self.open
        self.open = due, columns, sent[ranks], change
