"""Distributed optimizers. Each changes the optimizer that it is given, and returns it.

All take the same first two arguments, so that one can replace another. Keyword options are
those of the class of the same name in `kungfu.algorithms`.
"""

from collections.abc import Callable, Iterable
from typing import Any

from kungfu import Group, algorithms, monitors
from kungfu.torch._mixins._algorithm import AlgorithmOptimizer
from kungfu.torch._mixins._synchronous import DistributedOptimizer

__all__ = [
    "AdaptiveSGDOptimizer",
    "AlgorithmOptimizer",
    "DecentralizedSGDOptimizer",
    "LocalSGDOptimizer",
    "MonitorGradientNoiseScaleOptimizer",
    "MonitorGradientVarianceOptimizer",
    "PairAveragingOptimizer",
    "StochasticGradientPushOptimizer",
    "SynchronousAveragingOptimizer",
    "SynchronousSGDOptimizer",
]

_Named = Iterable[tuple[str, Any]] | None


def SynchronousSGDOptimizer(optimizer: Any, named_parameters: _Named, op: str | None = None) -> Any:
    """`DistributedOptimizer`, but by default it applies the **sum** of the ranks' gradients.

    That is KungFu's behaviour, and acts as a learning rate multiplied by the number of ranks.
    Pass `op="avg"` for the mean.
    """
    return DistributedOptimizer(optimizer, named_parameters, op="sum" if op is None else op)


def SynchronousAveragingOptimizer(
    optimizer: Any, named_parameters: _Named = None, **options: Any
) -> Any:
    """Pulls each rank's weights `alpha` of the way to the mean, at every step."""
    return _wrap(optimizer, named_parameters, algorithms.SynchronousAveraging, options)


def PairAveragingOptimizer(optimizer: Any, named_parameters: _Named = None, **options: Any) -> Any:
    """Averages the weights with a random peer's, and never waits for one."""
    return _wrap(optimizer, named_parameters, algorithms.PairAveraging, options)


def AdaptiveSGDOptimizer(optimizer: Any, named_parameters: _Named = None, **options: Any) -> Any:
    """Synchronous averaging for `change_step` steps, then synchronous SGD."""
    return _wrap(optimizer, named_parameters, algorithms.AdaptiveSGD, options)


def LocalSGDOptimizer(optimizer: Any, named_parameters: _Named = None, **options: Any) -> Any:
    """Averages the weights after every `period` steps."""
    return _wrap(optimizer, named_parameters, algorithms.LocalSGD, options)


def StochasticGradientPushOptimizer(
    optimizer: Any, named_parameters: _Named = None, **options: Any
) -> Any:
    """Gossips with `peers_per_step` ranks of a `graph`, optionally with `overlap`."""
    return _wrap(optimizer, named_parameters, algorithms.StochasticGradientPush, options)


def DecentralizedSGDOptimizer(
    optimizer: Any, named_parameters: _Named = None, **options: Any
) -> Any:
    """D-PSGD: averages the weights with those of both neighbours."""
    return _wrap(optimizer, named_parameters, algorithms.DecentralizedSGD, options)


def MonitorGradientNoiseScaleOptimizer(
    optimizer: Any,
    named_parameters: _Named = None,
    *,
    device_batch_size: int,
    monitor_interval: int = 1,
    alpha: float = 0.9,
    group: Group | None = None,
) -> Any:
    """Applies the mean gradient. `optimizer.monitor.value` is the gradient noise scale."""
    monitor = monitors.GradientNoiseScale(
        device_batch_size, interval=monitor_interval, alpha=alpha, group=group
    )
    options = {"monitors": [monitor], "group": group}
    return _wrap(optimizer, named_parameters, algorithms.SynchronousSGD, options)


def MonitorGradientVarianceOptimizer(
    optimizer: Any,
    named_parameters: _Named = None,
    *,
    monitor_interval: int = 1,
    group: Group | None = None,
) -> Any:
    """Applies the mean gradient. `optimizer.monitor.value` is the gradients' variance."""
    monitor = monitors.GradientVariance(interval=monitor_interval, group=group)
    options = {"monitors": [monitor], "group": group}
    return _wrap(optimizer, named_parameters, algorithms.SynchronousSGD, options)


def _wrap(
    optimizer: Any, named: _Named, kind: Callable[..., algorithms.Algorithm], options: Any
) -> Any:
    if isinstance(named, str) or not isinstance(named, Iterable | None):
        raise TypeError(
            f"The second argument is model.named_parameters() or None, not {named!r}. "
            "Pass options by keyword."
        )
    return AlgorithmOptimizer(optimizer, kind(**options))
