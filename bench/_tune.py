"""Finds AUTO's thresholds: forces each side of one, and looks for the size at which they cross."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace

from kungfu.bench._cases import DTYPES, Case
from kungfu.bench._contenders import Calls, Variant
from kungfu.bench._job import running
from kungfu.bench._libraries import KungFu
from kungfu.bench._options import Options
from kungfu.bench._progress import Progress
from kungfu.bench._report import Report
from kungfu.bench._setup import layout_of
from kungfu.bench._timing import time_case
from kungfu.bench._units import parse_sizes
from kungfu.collective import Tuning

_UNLIMITED = 1 << 40
# No call above 256 KiB is small, whatever the thresholds.
_SMALL_SIZES = parse_sizes("256..256K")
_RING_SIZES = parse_sizes("4K..16M")


def tune(options: Options, report: Report, progress: Progress) -> None:
    layout = layout_of(options)
    hosts, neighbours = len(layout.hosts), max(host.slots for host in layout.hosts) - 1
    # The small limits count partial sums, which are float32 for the 16-bit types.
    widening = 2 if DTYPES[options.dtype][0] == 2 else 1
    progress.show("starting kungfu")
    with running([KungFu()], layout, options.timeout) as (job,):
        report.introduce([job])

        def find(sizes: Sequence[int], sides: dict[str, Tuning]) -> int:
            pair = [Calls(job, Variant("AUTO", thresholds=asdict(t)), n) for n, t in sides.items()]
            ratios = []
            for size in progress.track(sizes):
                case = Case.of_size("all_reduce", options.dtype, size, layout.ranks)
                below, above = time_case(case, pair, [], options, report, progress)
                ratios.append(below["seconds"] / above["seconds"])
            return crossing(sizes, ratios)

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
    if neighbours:
        tuning = replace(tuning, local_small_bytes=small * neighbours)
    if hosts > 1:
        tuning = replace(tuning, network_small_bytes=small * (hosts - 1).bit_length())
    tuning.save(options.tune)
    report.settings["thresholds"] = asdict(tuning)
    found = ", ".join(f"{name} = {value}" for name, value in asdict(tuning).items())
    report.notes += [f"Thresholds: {found}.", f"Load them with: kungfu-run -tuning {options.tune}"]


def crossing(sizes: Sequence[int], ratios: Sequence[float]) -> int:
    """The size up to which to use the first of two ways, given its time over the second's.

    Sizes are doublings. The cut minimises the product of all times, so that one noisy size cannot
    move it far, and it lies between two measured sizes, so that neither is tuned to.
    """
    best = min(range(len(sizes) + 1), key=lambda cut: sum(map(math.log, ratios[:cut])))
    return round(sizes[0] * 2 ** (best - 0.5))
