"""`--tune`: forces each side of one of AUTO's thresholds, and finds the size where they cross."""

import math
from collections.abc import Sequence
from dataclasses import asdict

from kungfu.bench.launching import KUNGFU
from kungfu.bench.modes._collectives import time_case
from kungfu.bench.modes._run import BenchRun
from kungfu.bench.timing import Contender
from kungfu.bench.units import parse_sizes
from kungfu.bench.workload import DTYPES, Case, Variant
from kungfu.collective import Tuning
from kungfu.collective.strategies import small_call_bytes

_UNLIMITED = 1 << 40
# No call above 256 KiB is small, whatever the thresholds.
_SMALL_SIZES = parse_sizes("256..256K")
_RING_SIZES = parse_sizes("4K..16M")


def find_thresholds(run: BenchRun) -> None:
    hosts, most_slots = len(run.layout.hosts), max(run.layout.hosts.values())
    # The small limits count partial sums, which are float32 for the 16-bit types.
    widening = 2 if DTYPES[run.options.dtype][0] == 2 else 1
    ring_bytes = Tuning().ring_block_bytes
    with run.jobs(KUNGFU):
        if hosts > 1:
            sides = {"log n hops": _never_small(_UNLIMITED), "ring": _never_small(0)}
            ring_bytes = _measure_crossover(run, _RING_SIZES, sides) // hosts
        always_small = Tuning(local_small_bytes=_UNLIMITED, network_small_bytes=_UNLIMITED)
        sides = {"small": always_small, "not small": _never_small(ring_bytes)}
        sizes = [size // widening for size in _SMALL_SIZES]
        small = _measure_crossover(run, sizes, sides) * widening
    local_bytes, network_bytes = small_call_bytes(small, hosts, most_slots)
    # A limit that this layout does not use keeps its default.
    tuning = Tuning(
        local_small_bytes=local_bytes or Tuning().local_small_bytes,
        network_small_bytes=network_bytes or Tuning().network_small_bytes,
        ring_block_bytes=ring_bytes,
    )
    tuning.save(run.options.tune)
    run.settings["thresholds"] = thresholds = asdict(tuning)
    del thresholds["strategies"]
    found = ", ".join(f"{name} = {value}" for name, value in thresholds.items())
    run.notes.append(f"Thresholds: {found}.")
    run.notes.append(f"Load them with: kungfu-run -tuning {run.options.tune}")


def _never_small(ring_bytes: int) -> Tuning:
    return Tuning(local_small_bytes=0, network_small_bytes=0, ring_block_bytes=ring_bytes)


def _measure_crossover(run: BenchRun, sizes: Sequence[int], sides: dict[str, Tuning]) -> int:
    pair = [Contender(n, KUNGFU, Variant("AUTO", thresholds=asdict(t))) for n, t in sides.items()]
    ratios = []
    for size in run.progress.track(sizes):
        case = Case.of_size("all_reduce", run.options.dtype, size, run.layout.ranks)
        below, above = time_case(run, case, pair, [])
        ratios.append(below / above)
    return find_crossover(sizes, ratios)


def find_crossover(sizes: Sequence[int], ratios: Sequence[float]) -> int:
    """The size up to which to use the first of two ways, given its time over the second's.

    Sizes are doublings. The cut minimises the product of all times, so that one noisy size cannot
    move it far, and it lies between two measured sizes, so that neither is tuned to.
    """
    best = min(range(len(sizes) + 1), key=lambda cut: sum(map(math.log, ratios[:cut])))
    return round(sizes[0] * 2 ** (best - 0.5))
