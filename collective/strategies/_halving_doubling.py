"""Halving and doubling for any n: ceil(log2 n) rounds, in which a rank sends n - 1 blocks in all.

`around[i]` is the rank i places after this one, and also the block that it owns. A rank that still
holds the first `held` of those blocks keeps the first `kept` = ceil(held / 2). It sends the rest to
the rank `kept` places on, for which they are the first blocks. With 5 ranks:

    held  kept   blocks around[...]
     5     3     0 1 2 | 3 4   -> around[3]
     3     2     0 1 | 2       -> around[2]
     2     1     0 | 1         -> around[1]

Doubling runs the rounds backwards. Because partners are found by distance, no rank sits out or
carries double when n is not a power of two. Ranks are ordered across hosts, so the long, heavy
first rounds stay within a host when every host has the same even number of ranks.
"""

from kungfu.collective.strategies._hosts import Hosts, across_hosts, starting_at
from kungfu.collective.strategies._plan import Buffer, Step
from kungfu.collective.strategies._steps import INPUT, OUTPUT, SCRATCH, receive, reduce, send


def _rounds(held: int) -> list[tuple[int, int]]:
    kept = (held + 1) // 2
    return [(held, kept), *_rounds(kept)] if held > 1 else []


def halving_steps(hosts: Hosts, rank: int) -> list[Step]:
    around = starting_at(across_hosts(hosts), rank)
    # Where each block's value is. The same on every rank, so it also tells what a peer sends from.
    location = [INPUT] * len(around)
    steps = []
    for held, kept in _rounds(len(around)):
        target = OUTPUT if kept == 1 else SCRATCH
        # Last block first: the next round passes those on, and can start before this one ends.
        for index in reversed(range(held - kept)):
            wire = location[kept + index]
            steps.append(send(around[kept + index], around[kept], wire))
            steps.append(reduce(around[index], around[-kept], wire, location[index], target))
            location[index] = target
    return steps


def doubling_steps(hosts: Hosts, rank: int, own: Buffer) -> list[Step]:
    around = starting_at(across_hosts(hosts), rank)
    steps = []
    for held, kept in reversed(_rounds(len(around))):
        for index in range(held - kept):
            wire = own if index == 0 else OUTPUT
            steps.append(send(around[index], around[-kept], wire))
            steps.append(receive(around[kept + index], around[kept], wire, OUTPUT))
    return steps
