"""The ring: every rank sends only to the next, so each host link carries one stream each way.

    host A     host B
    0 -> 2 -> 1 -> 3 -+
    ^-----------------+

`around[i]` is the rank i places after this one, and also the block that it owns. A block starts at
the rank after its owner, collects a contribution at each of n - 1 hops, and goes round once more.
"""

from kungfu.collective.strategies._hosts import Hosts, host_by_host, starting_at
from kungfu.collective.strategies._plan import Buffer, Collective, Plan, Step
from kungfu.collective.strategies._steps import INPUT, OUTPUT, SCRATCH, receive, reduce, send


def reduce_scatter_steps(hosts: Hosts, rank: int) -> list[Step]:
    around = starting_at(host_by_host(hosts), rank)
    steps = []
    for hop in range(1, len(around)):
        wire = INPUT if hop == 1 else SCRATCH
        arriving = around[-hop - 1]
        target = OUTPUT if arriving == rank else SCRATCH
        steps.append(send(around[-hop], around[1], wire))
        steps.append(reduce(arriving, around[-1], wire, INPUT, target))
    return steps


def all_gather_steps(hosts: Hosts, rank: int, own: Buffer) -> list[Step]:
    around = starting_at(host_by_host(hosts), rank)
    steps = []
    for hop in range(1, len(around)):
        wire = own if hop == 1 else OUTPUT
        steps.append(send(around[1 - hop], around[1], wire))
        steps.append(receive(around[-hop], around[-1], wire, OUTPUT))
    return steps


def all_reduce_in_two_hops(collective: Collective, hosts: Hosts, rank: int, root: int) -> Plan:
    """Gives the ring's bits: the rank at which a block would start sums it, in the ring's order."""
    around = starting_at(host_by_host(hosts), rank)
    own, size, sums, results = around[-1], len(around), [], []
    for hop in range(1, size):
        source, target = INPUT if hop == 1 else SCRATCH, OUTPUT if hop == size - 1 else SCRATCH
        sums.append(send(around[-hop - 1], around[-hop], INPUT))
        sums.append(reduce(own, around[hop], INPUT, source, target)._replace(incoming_first=True))
        results.append(send(own, around[-hop], OUTPUT))
        results.append(receive(around[hop - 1], around[hop], OUTPUT, OUTPUT))
    return Plan(size, (*sums, *results))
