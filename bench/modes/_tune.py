"""`--tune`: forces each side of one of AUTO's thresholds, and finds the size where they cross."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace

from kungfu.bench.launching import KungFu
from kungfu.bench.modes._collectives import time_case
from kungfu.bench.modes._run import BenchRun
from kungfu.bench.timing import JobContender, Variant
from kungfu.bench.units import parse_sizes
from kungfu.bench.workload import DTYPES, Case
from kungfu.collective import Tuning
from kungfu.collective.strategies import small_call_bytes

_UNLIMITED = 1 << 40
# No call above 256 KiB is small, whatever the thresholds.
_SMALL_SIZES = parse_sizes("256..256K")
_RING_SIZES = parse_sizes("4K..16M")


def find_thresholds(run: BenchRun) -> None:
    layout = run.layout
    hosts, most_slots = len(layout.hosts), max(host.slots for host in layout.hosts)
    # The small limits count partial sums, which are float32 for the 16-bit types.
    widening = 2 if DTYPES[run.options.dtype][0] == 2 else 1
    with run.jobs(KungFu()) as (job,):

        def find(sizes: Sequence[int], sides: dict[str, Tuning]) -> int:
            pair = [
                JobContender(job, Variant("AUTO", thresholds=asdict(t)), n)
                for n, t in sides.items()
            ]
            ratios = []
            for size in run.progress.track(sizes):
                case = Case.of_size("all_reduce", run.options.dtype, size, layout.ranks)
                below, above = time_case(run, case, pair, [])
                ratios.append(below["seconds"] / above["seconds"])
            return find_crossover(sizes, ratios)

        tuning = Tuning()
        never_small = Tuning(local_small_bytes=0, network_small_bytes=0)
        if hosts > 1:
            sides = {
                "log n hops": replace(never_small, ring_block_bytes=_UNLIMITED),
                "ring": replace(never_small, ring_block_bytes=0),
            }
            tuning = replace(tuning, ring_block_bytes=find(_RING_SIZES, sides) // hosts)
        sides = {
            "small": Tuning(local_small_bytes=_UNLIMITED, network_small_bytes=_UNLIMITED),
            "not small": replace(never_small, ring_block_bytes=tuning.ring_block_bytes),
        }
        small = find([size // widening for size in _SMALL_SIZES], sides) * widening
    local_bytes, network_bytes = small_call_bytes(small, hosts, most_slots)
    # A limit that this layout does not use keeps its default.
    tuning = replace(
        tuning,
        local_small_bytes=local_bytes or tuning.local_small_bytes,
        network_small_bytes=network_bytes or tuning.network_small_bytes,
    )
    tuning.save(run.options.tune)
    run.report.settings["thresholds"] = asdict(tuning)
    found = ", ".join(f"{name} = {value}" for name, value in asdict(tuning).items())
    run.report.notes += [
        f"Thresholds: {found}.",
        f"Load them with: kungfu-run -tuning {run.options.tune}",
    ]


def find_crossover(sizes: Sequence[int], ratios: Sequence[float]) -> int:
    """The size up to which to use the first of two ways, given its time over the second's.

    Sizes are doublings. The cut minimises the product of all times, so that one noisy size cannot
    move it far, and it lies between two measured sizes, so that neither is tuned to.
    """
    best = min(range(len(sizes) + 1), key=lambda cut: sum(map(math.log, ratios[:cut])))
    return round(sizes[0] * 2 ** (best - 0.5))
