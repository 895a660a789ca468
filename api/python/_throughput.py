"""KungFu's measure of interference: the speed of monitored all-reduces, against an earlier one."""

import time
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from kungfu._core import Group, join_world, last_world
from kungfu.monitors import Throughput

# In bytes per second. Speeds of one membership say nothing of the next.
_meters: WeakKeyDictionary[Group, Throughput] = WeakKeyDictionary()
_logs: WeakKeyDictionary[Group, list[float]] = WeakKeyDictionary()


def _meter() -> Throughput:
    return _meters.setdefault(last_world(), Throughput())


def timed_all_reduce(group: Group, x: Any, op: str) -> Any:
    start = time.perf_counter()
    result = group.all_reduce(x, op=op)
    seconds = time.perf_counter() - start
    _meter().add((result if hasattr(result, "nbytes") else np.asarray(result)).nbytes, seconds)
    return result


def monitored_all_reduce(x: Any, op: str = "sum") -> Any:
    """`kf.all_reduce`, counted by `calc_stats`."""
    return timed_all_reduce(join_world(), x, op)


def calc_stats() -> None:
    """Works out the speed of the monitored all-reduces since the last call, if there were any."""
    if _meter().has_measured:
        _meter().end_period()


def log_stats() -> None:
    """Keeps the last speed for `print_strategy_stats`."""
    _logs.setdefault(last_world(), []).append(_meter().value)


def print_strategy_stats() -> None:
    for number, speed in enumerate(_logs.get(last_world(), [_meter().value])):
        print(f"all-reduce throughput #{number}: {speed / 2**20:.2f} MiB/s")


def check_interference() -> int:
    """1 if over half of the ranks, which all call it, are below 0.8 of their first speed."""
    join_world()  # So that the meter is that of the world which votes.
    return int(_meter().has_dropped(0.8))
