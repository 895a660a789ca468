"""Finds out whether the ranks on this machine outnumber the cores that they may use.

Neither hosts nor one rank's affinity can tell: a machine may hold several hosts, and a rank that
is pinned to one core may have it to itself.
"""

import os
from pathlib import Path

# For each machine, its ranks and its usable cores.
CpuUsage = dict[str, list[list[int]]]


def own_usage(rank: int, host: str) -> CpuUsage:
    try:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()[:13]
    except OSError:
        machine = host
    return {machine: [[rank], sorted(os.sched_getaffinity(0))]}


def merge_usage(ours: CpuUsage, theirs: CpuUsage) -> CpuUsage:
    merged = ours | theirs
    for machine in ours.keys() & theirs.keys():
        pairs = zip(ours[machine], theirs[machine], strict=True)
        merged[machine] = [list({*first, *second}) for first, second in pairs]
    return merged


def is_crowded(usage: CpuUsage, rank: int) -> bool:
    return any(rank in ranks and len(ranks) > len(cores) for ranks, cores in usage.values())
