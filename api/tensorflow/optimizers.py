"""Ways to train a Keras model on many ranks. Each changes the optimizer given, and returns it.

`name`, `use_locking`, `with_keras` and the options for NCCL and fusion have no effect. They are
kept so that KungFu's scripts run.
"""

from typing import Any

import kungfu
from kungfu import algorithms, monitors
from kungfu._core import ErrorFeedback, check_compression
from kungfu.tensorflow._fit._coordination import hook_keras
from kungfu.tensorflow._updates._algorithm import AlgorithmRule
from kungfu.tensorflow._updates._gradients import GradientReduction
from kungfu.tensorflow._updates._optimizer import distribute
from kungfu.tensorflow._updates._rule import SynchronousRule

__all__ = [
    "AdaptiveSGDOptimizer",
    "AlgorithmOptimizer",
    "DecentralizedSGDOptimizer",
    "DiLoCoOptimizer",
    "LocalSGDOptimizer",
    "MonitorGradientNoiseScaleOptimizer",
    "MonitorGradientVarianceOptimizer",
    "PairAveragingOptimizer",
    "StochasticGradientPushOptimizer",
    "SynchronousAveragingOptimizer",
    "SynchronousSGDOptimizer",
]

hook_keras()


def AlgorithmOptimizer(optimizer: Any, algorithm: algorithms.Algorithm) -> Any:
    """Steps by any of `kungfu.algorithms`, which becomes `optimizer.algorithm`."""
    if not isinstance(algorithm, algorithms.Algorithm):
        raise TypeError(f"expected an instance of one of kungfu.algorithms, not {algorithm!r}")
    return distribute(optimizer, AlgorithmRule(algorithm))


def SynchronousSGDOptimizer(
    optimizer: Any,
    nccl: bool = False,
    nccl_fusion: bool = False,
    hierarchical_nccl: bool = False,
    monitor: bool = False,
    name: str | None = None,
    use_locking: bool = False,
    with_keras: bool = False,
    *,
    compression: str | None = None,
) -> Any:
    """Applies the mean of the ranks' gradients. `compression` may be "int8"."""
    feedback = ErrorFeedback() if check_compression(compression) else None
    return distribute(optimizer, SynchronousRule(GradientReduction(feedback=feedback)))


def SynchronousAveragingOptimizer(
    optimizer: Any,
    name: str | None = None,
    alpha: float = 0.1,
    use_locking: bool = False,
    with_keras: bool = False,
) -> Any:
    """Moves the weights `alpha` of the way to the ranks' mean, then applies the local gradient."""
    return AlgorithmOptimizer(optimizer, algorithms.SynchronousAveraging(alpha))


def AdaptiveSGDOptimizer(
    optimizer: Any,
    change_step: int,
    alpha: float = 0.1,
    name: str | None = None,
    use_locking: bool = False,
    with_keras: bool = False,
    *,
    compression: str | None = None,
) -> Any:
    """Model averaging for `change_step` steps, then synchronous SGD from rank 0's state."""
    algorithm = algorithms.AdaptiveSGD(change_step, alpha, compression=compression)
    return AlgorithmOptimizer(optimizer, algorithm)


def LocalSGDOptimizer(optimizer: Any, period: int = 8) -> Any:
    """Ranks step by themselves, and average their weights every `period` steps."""
    return AlgorithmOptimizer(optimizer, algorithms.LocalSGD(period))


def DiLoCoOptimizer(optimizer: Any, period: int = 100, **options: Any) -> Any:
    """Ranks step by themselves, and take an outer step on their mean change once in `period`."""
    return AlgorithmOptimizer(optimizer, algorithms.DiLoCo(period, **options))


def PairAveragingOptimizer(
    optimizer: Any,
    fuse_requests: bool = True,
    fused_model_name: str | None = None,
    name: str | None = None,
    use_locking: bool = False,
    with_keras: bool = False,
) -> Any:
    """Averages the weights with a random peer's, and never waits for one."""
    return AlgorithmOptimizer(optimizer, algorithms.PairAveraging(name=fused_model_name))


def StochasticGradientPushOptimizer(optimizer: Any, **options: Any) -> Any:
    """Gossips with `peers_per_step` ranks of a `graph`, optionally with `overlap`."""
    return AlgorithmOptimizer(optimizer, algorithms.StochasticGradientPush(**options))


def DecentralizedSGDOptimizer(optimizer: Any, **options: Any) -> Any:
    """D-PSGD: averages the weights with those of both neighbours."""
    return AlgorithmOptimizer(optimizer, algorithms.DecentralizedSGD(**options))


def MonitorGradientNoiseScaleOptimizer(
    optimizer: Any,
    device_batch_size: int,
    monitor_interval: int = 1,
    alpha: float = 0.9,
    verbose: bool = False,
    name: str | None = None,
    use_locking: bool = False,
) -> Any:
    """Applies the mean gradient. `optimizer.monitor.value` is the gradient noise scale."""
    monitor = monitors.GradientNoiseScale(device_batch_size, interval=monitor_interval, alpha=alpha)
    return _monitored(optimizer, monitor, "Gradient Noise Scale" if verbose else None)


def MonitorGradientVarianceOptimizer(
    optimizer: Any,
    monitor_interval: int = 1,
    name: str | None = None,
    use_locking: bool = False,
    *,
    verbose: bool = True,
) -> Any:
    """Applies the mean gradient. `optimizer.monitor.value` is the gradients' variance."""
    monitor = monitors.GradientVariance(interval=monitor_interval)
    return _monitored(optimizer, monitor, "Variance" if verbose else None)


def _monitored(optimizer: Any, monitor: Any, label: str | None) -> Any:
    def show() -> None:
        if label and monitor.is_fresh and kungfu.rank() == 0:
            print(f"{label}: {monitor.value:g}")

    return distribute(optimizer, AlgorithmRule(algorithms.SynchronousSGD([monitor]), show))
