"""Trains a small neural network on scikit-learn's digits, with NumPy alone.

    kungfu-run -np 4 python examples/digits.py

Each rank takes its share of every batch, and the ranks add up their gradients. So any number of
ranks reaches the same weights, to rounding, as one process.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits

import kungfu as kf

BATCH, HIDDEN, LEARNING_RATE = 64, 64, 0.3


def forward(weights, images):
    hidden = np.tanh(images @ weights[0] + weights[1])
    scores = hidden @ weights[2] + weights[3]
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def loss_and_gradients(weights, images, labels):
    """Sums over the samples, not means, so that shares of unequal size add up correctly."""
    hidden, chances = forward(weights, images)
    loss = -np.log(chances[np.arange(len(labels)), labels]).sum()
    error = chances - np.eye(10)[labels]
    inner = (error @ weights[2].T) * (1 - hidden**2)
    return loss, [images.T @ inner, inner.sum(axis=0), hidden.T @ error, error.sum(axis=0)]


def main():
    parser = argparse.ArgumentParser(description="Trains a digit classifier on every rank.")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--save", metavar="FILE", help="write the weights to this .npz file")
    options = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    images = images / 16
    shuffler = np.random.default_rng(0)
    test, train = np.split(shuffler.permutation(len(labels)), [360])

    random = np.random.default_rng(kf.rank())
    shapes = [(64, HIDDEN), (HIDDEN,), (HIDDEN, 10), (10,)]
    weights = [kf.broadcast(random.normal(0, 0.1, shape), root=0) for shape in shapes]

    for epoch in range(1, options.epochs + 1):
        epoch_loss = 0.0
        for batch in np.array_split(shuffler.permutation(train), len(train) // BATCH):
            share = batch[kf.rank() :: kf.size()]
            loss, gradients = loss_and_gradients(weights, images[share], labels[share])
            epoch_loss += loss
            for weight, gradient in zip(weights, gradients, strict=True):
                kf.all_reduce(gradient, out=gradient)
                weight -= LEARNING_RATE / len(batch) * gradient
        epoch_loss = kf.all_reduce(epoch_loss) / len(train)
        if kf.rank() == 0 and (epoch % 5 == 0 or epoch == options.epochs):
            accuracy = (forward(weights, images[test])[1].argmax(axis=1) == labels[test]).mean()
            print(f"epoch {epoch:2}: loss {epoch_loss:.4f}, test accuracy {accuracy:.1%}")

    identical = kf.consensus(np.concatenate([weight.ravel() for weight in weights]))
    if kf.rank() == 0:
        print(f"{kf.size()} ranks ended with {'identical' if identical else 'DIFFERENT'} weights")
        if options.save:
            np.savez(options.save, *weights)


if __name__ == "__main__":
    main()
