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
    "DiLoCoOptimizer",
    "LocalSGDOptimizer",
    "MonitorGradientNoiseScaleOptimizer",
    "MonitorGradientVarianceOptimizer",
    "PairAveragingOptimizer",
    "StochasticGradientPushOptimizer",
    "SynchronousAveragingOptimizer",
    "SynchronousSGDOptimizer",
]

_Named = Iterable[tuple[str, Any]] | None


def SynchronousSGDOptimizer(
    optimizer: Any, named_parameters: _Named, op: str | None = None, *, compression: Any = None
) -> Any:
    """`DistributedOptimizer`, but by default it applies the **sum** of the ranks' gradients.

    That is KungFu's behaviour, and acts as a learning rate multiplied by the number of ranks.
    Pass `op="avg"` for the mean.
    """
    op = "sum" if op is None else op
    return DistributedOptimizer(optimizer, named_parameters, op=op, compression=compression)


def _wrapper_for(kind: Callable[..., algorithms.Algorithm]) -> Callable[..., Any]:
    def wrap(optimizer: Any, named_parameters: _Named = None, **options: Any) -> Any:
        if isinstance(named_parameters, str) or not isinstance(named_parameters, Iterable | None):
            raise TypeError(
                "The second argument is model.named_parameters() or None, "
                f"not {named_parameters!r}. Pass options by keyword."
            )
        return AlgorithmOptimizer(optimizer, kind(**options))

    wrap.__name__ = wrap.__qualname__ = f"{kind.__name__}Optimizer"
    wrap.__doc__ = kind.__doc__
    return wrap


AdaptiveSGDOptimizer = _wrapper_for(algorithms.AdaptiveSGD)
DecentralizedSGDOptimizer = _wrapper_for(algorithms.DecentralizedSGD)
DiLoCoOptimizer = _wrapper_for(algorithms.DiLoCo)
LocalSGDOptimizer = _wrapper_for(algorithms.LocalSGD)
PairAveragingOptimizer = _wrapper_for(algorithms.PairAveraging)
StochasticGradientPushOptimizer = _wrapper_for(algorithms.StochasticGradientPush)
SynchronousAveragingOptimizer = _wrapper_for(algorithms.SynchronousAveraging)
_monitored = _wrapper_for(algorithms.SynchronousSGD)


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
    return _monitored(optimizer, named_parameters, monitors=[monitor], group=group)


def MonitorGradientVarianceOptimizer(
    optimizer: Any,
    named_parameters: _Named = None,
    *,
    monitor_interval: int = 1,
    group: Group | None = None,
) -> Any:
    """Applies the mean gradient. `optimizer.monitor.value` is the gradients' variance."""
    monitor = monitors.GradientVariance(interval=monitor_interval, group=group)
    return _monitored(optimizer, named_parameters, monitors=[monitor], group=group)
