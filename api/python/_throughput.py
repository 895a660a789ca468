"""KungFu's measure of interference: the speed of monitored all-reduces, against an earlier one."""

import time
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from kungfu._core import _state
from kungfu._core._group import Group
from kungfu.monitors import Throughput


class _Meter(Throughput):
    """In bytes per second."""

    def __init__(self) -> None:
        super().__init__()
        self.log: list[float] = []


# Speeds of one membership say nothing of the next.
_meters: WeakKeyDictionary[Group, _Meter] = WeakKeyDictionary()


def _meter() -> _Meter:
    return _meters.setdefault(_state.last_world(), _Meter())


def note_call(nbytes: int, seconds: float) -> None:
    _meter().add(nbytes, seconds)


def monitored_all_reduce(x: Any, op: str = "sum") -> Any:
    """`kf.all_reduce`, counted by `calc_stats`."""
    world, start = _state.join(), time.perf_counter()
    result = world.all_reduce(x, op=op)
    seconds = time.perf_counter() - start
    note_call((result if hasattr(result, "nbytes") else np.asarray(result)).nbytes, seconds)
    return result


def calc_stats() -> None:
    """Works out the speed of the monitored all-reduces since the last call, if there were any."""
    meter = _meter()
    if meter._seconds:
        meter.end_period()


def log_stats() -> None:
    """Keeps the last speed for `print_strategy_stats`."""
    meter = _meter()
    meter.log.append(meter.value)


def print_strategy_stats() -> None:
    meter = _meter()
    for number, speed in enumerate(meter.log or [meter.value]):
        print(f"all-reduce throughput #{number}: {speed / 2**20:.2f} MiB/s")


def check_interference() -> int:
    """Every rank calls it. 1 if over half are below 0.8 of the first speed that they checked."""
    _state.join()  # So that the meter is that of the world which votes.
    return int(_meter().has_dropped(0.8))
