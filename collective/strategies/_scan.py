"""Scans: rank r gets the reduction of ranks 0 to r. Data only moves to higher ranks.

    chain      0 -> 1 -> 2 -> 3    n - 1 hops, which segments pipeline. Each rank sends once.
    doubling   r -> r + 1, then r -> r + 2, r + 4, ...    log n hops, and as many sends.

An exclusive scan first moves every input up one rank, and then scans ranks 1 to n - 1.
"""

from functools import partial

from kungfu.collective.strategies._hosts import Hosts
from kungfu.collective.strategies._plan import Buffer, Collective, Plan, PlanFunction, Step
from kungfu.collective.strategies._steps import (
    COPY,
    INPUT,
    OUTPUT,
    SCRATCH,
    receive,
    reduce,
    send,
)


def scan_plans(*, doubling: bool) -> dict[Collective, PlanFunction]:
    return dict.fromkeys((Collective.SCAN, Collective.EXCLUSIVE_SCAN), partial(_scan, doubling))


def _scan(doubling: bool, collective: Collective, hosts: Hosts, rank: int, root: int) -> Plan:
    size, first = len(hosts), int(collective == Collective.EXCLUSIVE_SCAN)
    steps, held = [], INPUT
    if first:
        if rank + 1 < size:
            steps.append(send(0, rank + 1, INPUT))
        if rank == 0:
            return Plan(1, tuple(steps))
        steps.append(receive(0, rank - 1, INPUT, held := SCRATCH))

    def wire(sender: int, distance: int) -> Buffer:
        is_unreduced = sender == 0 or (doubling and distance == 1)
        return INPUT if is_unreduced and not first else SCRATCH

    for distance in [1 << bit for bit in range((size - 1).bit_length())] if doubling else [1]:
        ahead, behind, level = rank + distance, rank - distance, []
        if behind >= first:
            level.append(reduce(0, behind, wire(behind, distance), held, SCRATCH))
            held = SCRATCH
        if ahead < size:
            level.append(send(0, ahead, wire(rank, distance)))
        # A chain passes on what it has just reduced, and doubling what it held before.
        steps += reversed(level) if doubling else level
    return Plan(1, (*steps, Step(COPY, 0, source=held, target=OUTPUT)))
