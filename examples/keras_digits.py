"""Trains a small network on scikit-learn's digits, with Keras on any of its back ends.

kungfu-run -np 2 python examples/keras_digits.py
KERAS_BACKEND=jax kungfu-run -np 2 python examples/keras_digits.py --optimizer gossip
"""

import argparse

import keras
import numpy as np
from sklearn.datasets import load_digits

import kungfu as kf
from kungfu.tensorflow import callbacks, optimizers

BATCH, TEST_SAMPLES, RATE = 32, 360, 0.01
OPTIMIZERS = {
    "synchronous": optimizers.SynchronousSGDOptimizer,
    "averaging": optimizers.SynchronousAveragingOptimizer,
    "pairs": optimizers.PairAveragingOptimizer,
    "local": optimizers.LocalSGDOptimizer,
    "gossip": optimizers.StochasticGradientPushOptimizer,
}


def load_data():
    """Every rank gets as many samples as the others, so that all take as many steps."""
    images, labels = load_digits(return_X_y=True)
    images = images.astype("float32") / 16
    test, train = np.split(np.random.default_rng(0).permutation(len(labels)), [TEST_SAMPLES])
    own = train[kf.rank() :: kf.size()][: len(train) // kf.size()]
    return (images[own], labels[own]), (images[test], labels[test])


def main():
    parser = argparse.ArgumentParser(description="Trains a digit classifier on every rank.")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="synchronous")
    options = parser.parse_args()

    train, test = load_data()
    model = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
    )
    optimizer = OPTIMIZERS[options.optimizer](keras.optimizers.Adam(RATE))
    model.compile(
        optimizer,
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
        jit_compile="auto" if keras.backend.backend() == "jax" else False,
    )
    model.fit(
        *train,
        batch_size=BATCH,
        epochs=options.epochs,
        verbose=2 if kf.rank() == 0 else 0,
        callbacks=[
            callbacks.BroadcastGlobalVariablesCallback(),
            callbacks.MetricAverageCallback(),
            callbacks.LearningRateWarmupCallback(RATE, warmup_epochs=2),
        ],
    )

    optimizer.synchronize_weights()
    identical = kf.consensus(np.concatenate([w.ravel() for w in model.get_weights()]))
    if kf.rank() == 0:
        print(f"test accuracy {model.evaluate(*test, verbose=0)[1]:.1%}")
        print(f"{kf.size()} ranks ended with {'identical' if identical else 'DIFFERENT'} weights")


if __name__ == "__main__":
    main()
