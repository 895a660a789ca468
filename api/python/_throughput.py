"""KungFu's measure of interference: the speed of monitored all-reduces, against an earlier one."""

import time
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from kungfu import _state
from kungfu._group import Group

_SLOW_SHARE = 0.8


@dataclass
class _Meter:
    """Speeds are in bytes per second."""

    nbytes: int = 0
    seconds: float = 0.0
    speed: float = 0.0
    reference: float = 0.0
    log: list[float] = field(default_factory=list)


# Speeds of one membership say nothing of the next.
_meters: WeakKeyDictionary[Group, _Meter] = WeakKeyDictionary()


def _meter() -> _Meter:
    return _meters.setdefault(_state.last_world(), _Meter())


def note_call(nbytes: int, seconds: float) -> None:
    meter = _meter()
    meter.nbytes += nbytes
    meter.seconds += seconds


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
    if meter.seconds:
        meter.speed, meter.nbytes, meter.seconds = meter.nbytes / meter.seconds, 0, 0.0


def log_stats() -> None:
    """Keeps the last speed for `print_strategy_stats`."""
    meter = _meter()
    meter.log.append(meter.speed)


def print_strategy_stats() -> None:
    meter = _meter()
    for number, speed in enumerate(meter.log or [meter.speed]):
        print(f"all-reduce throughput #{number}: {speed / 2**20:.2f} MiB/s")


def check_interference() -> int:
    """Every rank calls it. 1 if over half are below 0.8 of the first speed that they checked."""
    world, meter = _state.join(), _meter()
    meter.reference = meter.reference or meter.speed
    is_slow = meter.speed < _SLOW_SHARE * meter.reference
    return int(world.all_reduce(np.array([is_slow], np.int32))[0] > world.size() / 2)
