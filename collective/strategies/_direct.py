"""Direct exchange: every block goes straight to the rank that needs it.

    0 --- 1
    |  X  |      At distance d, a rank sends to rank + d and receives from rank - d,
    3 --- 2      so no rank is everyone's first peer.

As an all-reduce this is n stars, one rooted at each rank, with one block each.
"""

from kungfu.collective.strategies._hosts import Hosts
from kungfu.collective.strategies._plan import Buffer, Collective, Plan, Step
from kungfu.collective.strategies._steps import INPUT, OUTPUT, SCRATCH, copy, receive, reduce, send


def _partners(size: int, rank: int) -> list[tuple[int, int]]:
    return [((rank + distance) % size, (rank - distance) % size) for distance in range(1, size)]


def reduce_scatter_steps(hosts: Hosts, rank: int) -> list[Step]:
    last = (rank + 1) % len(hosts)
    source = INPUT
    steps = []
    for ahead, behind in _partners(len(hosts), rank):
        steps.append(send(ahead, ahead, INPUT))
        steps.append(reduce(rank, behind, INPUT, source, OUTPUT if behind == last else SCRATCH))
        source = SCRATCH
    return steps


def all_gather_steps(hosts: Hosts, rank: int, own: Buffer) -> list[Step]:
    steps = []
    for ahead, behind in _partners(len(hosts), rank):
        steps.append(send(rank, ahead, own))
        steps.append(receive(behind, behind, own, OUTPUT))
    return steps


def compressed_all_reduce(collective: Collective, hosts: Hosts, rank: int, root: int) -> Plan:
    """For two or more ranks whose sends and copies round: each value meets at most two of those.

    A ring would round at every hop. A block's owner copies the same sum that it sends, and so gets
    the same bits as the others.
    """
    sums = [
        step._replace(target=SCRATCH) if step.target == OUTPUT else step
        for step in reduce_scatter_steps(hosts, rank)
    ]
    own = copy(rank)._replace(source=SCRATCH)
    return Plan(len(hosts), (*sums, *all_gather_steps(hosts, rank, SCRATCH), own))


def all_to_all(collective: Collective, hosts: Hosts, rank: int, root: int) -> Plan:
    size = len(hosts)
    steps = []
    for ahead, behind in _partners(size, rank):
        steps.append(send(rank * size + ahead, ahead, INPUT))
        steps.append(receive(behind * size + rank, behind, INPUT, OUTPUT))
    return Plan(size * size, (*steps, copy(rank * size + rank)))
