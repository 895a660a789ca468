"""A worker's share of its host: a GPU, CPUs and threads."""

import math
from collections.abc import Sequence


def gpu_for(slot: int, visible: str | None) -> str:
    """The slot's entry of `CUDA_VISIBLE_DEVICES`, or -1, which hides every GPU."""
    if visible is None:
        return str(slot)
    entries = [entry.strip() for entry in visible.split(",")][: slot + 1]
    # CUDA itself stops reading the list at the first entry that is no device.
    valid = all(entry.isdigit() or entry.startswith(("GPU-", "MIG-")) for entry in entries)
    return entries[slot] if valid and slot < len(entries) else "-1"


def cpus_for(slot: int, slots: int, cpus: Sequence[int]) -> list[int]:
    """An even, contiguous share. With more slots than CPUs, neighbours share one."""
    start = slot * len(cpus) // slots
    return list(cpus[start : max(start + 1, (slot + 1) * len(cpus) // slots)])


def threads_for(slots: int, cpus: int, quota: float | None) -> int:
    """Left alone, every worker's OpenMP would start a thread for each CPU of the host."""
    return max(1, min(cpus, math.ceil(quota or cpus)) // slots)
