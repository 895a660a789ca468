"""The modes of `kungfu-bench`. Each takes a `BenchRun` and adds rows to it."""

from collections.abc import Callable

from kungfu.bench.modes._collectives import measure_collectives, measure_on_limited_links
from kungfu.bench.modes._convergence import compare_curves, measure_convergence
from kungfu.bench.modes._elastic import measure_elasticity, summarise_pauses
from kungfu.bench.modes._footprint import measure_memory, measure_startup
from kungfu.bench.modes._pipeline import measure_pipeline
from kungfu.bench.modes._predict import predict_times
from kungfu.bench.modes._run import BenchRun
from kungfu.bench.modes._straggler import compare_rates, measure_straggler
from kungfu.bench.modes._training import (
    compare_with_one_process,
    measure_training,
    require_identical_weights,
    step_times,
)
from kungfu.bench.modes._tune import find_crossover, find_thresholds
from kungfu.bench.modes._weights import measure_weights

__all__ = [
    "MODES",
    "BenchRun",
    "compare_curves",
    "compare_rates",
    "compare_with_one_process",
    "find_crossover",
    "require_identical_weights",
    "step_times",
    "summarise_pauses",
]

MODES: dict[str, Callable[[BenchRun], None]] = {
    "time": measure_collectives,
    "limited_links": measure_on_limited_links,
    "elastic": measure_elasticity,
    "weights": measure_weights,
    "startup": measure_startup,
    "memory": measure_memory,
    "train": measure_training,
    "pipeline": measure_pipeline,
    "straggler": measure_straggler,
    "convergence": measure_convergence,
    "tune": find_thresholds,
    "predict": predict_times,
}
