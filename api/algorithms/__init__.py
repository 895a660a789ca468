"""Ways to train one model on many ranks, on flat NumPy arrays. The frameworks' optimizers use them.

algorithm.before_step(weights, gradients)
weights -= learning_rate * gradients
algorithm.after_step(weights)
"""

from kungfu.algorithms._algorithm import Algorithm
from kungfu.algorithms._averaging import AdaptiveSGD, LocalSGD, SynchronousAveraging, SynchronousSGD
from kungfu.algorithms._diloco import DiLoCo
from kungfu.algorithms._gossip import DecentralizedSGD, StochasticGradientPush
from kungfu.algorithms._pairs import PairAveraging

__all__ = [
    "AdaptiveSGD",
    "Algorithm",
    "DecentralizedSGD",
    "DiLoCo",
    "LocalSGD",
    "PairAveraging",
    "StochasticGradientPush",
    "SynchronousAveraging",
    "SynchronousSGD",
]
