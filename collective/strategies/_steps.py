"""The four kinds of step, and the plans that a reduce-scatter and an all-gather make together."""

from collections.abc import Callable

from kungfu.collective.strategies._hosts import Hosts
from kungfu.collective.strategies._plan import Action, Buffer, Collective, Plan, PlanFunction, Step

INPUT, OUTPUT, SCRATCH = Buffer.INPUT, Buffer.OUTPUT, Buffer.SCRATCH
SEND, RECEIVE, REDUCE, COPY = Action.SEND, Action.RECEIVE, Action.REDUCE, Action.COPY

# Skips the argument handling of Step(...): pricing a ring of 1,024 builds four million steps.
_new = tuple.__new__


def send(block: int, peer: int, source: Buffer) -> Step:
    return _new(Step, (SEND, block, peer, source, None, None, False))


def receive(block: int, peer: int, wire: Buffer, target: Buffer) -> Step:
    return _new(Step, (RECEIVE, block, peer, None, target, wire, False))


def reduce(block: int, peer: int, wire: Buffer, source: Buffer, target: Buffer) -> Step:
    return _new(Step, (REDUCE, block, peer, source, target, wire, False))


def copy(block: int) -> Step:
    return Step(COPY, block, source=INPUT, target=OUTPUT)


def plans_from_halves(
    reduce_scatter_steps: Callable[[Hosts, int], list[Step]],
    all_gather_steps: Callable[[Hosts, int, Buffer], list[Step]],
) -> dict[Collective, PlanFunction]:
    """Three collectives from two halves, in which rank r owns block r.

    The first half leaves a rank's finished block in its OUTPUT. The second is told which buffer
    holds each rank's own block. One rank alone finishes each block, so all get the same bits.
    """

    def reduce_scatter(collective: Collective, hosts: Hosts, rank: int, root: int) -> Plan:
        steps = reduce_scatter_steps(hosts, rank) if len(hosts) > 1 else [copy(rank)]
        return Plan(len(hosts), tuple(steps))

    def all_gather(collective: Collective, hosts: Hosts, rank: int, root: int) -> Plan:
        return Plan(len(hosts), (*all_gather_steps(hosts, rank, INPUT), copy(rank)))

    def all_reduce(collective: Collective, hosts: Hosts, rank: int, root: int) -> Plan:
        first_half = reduce_scatter(collective, hosts, rank, root).steps
        return Plan(len(hosts), (*first_half, *all_gather_steps(hosts, rank, OUTPUT)))

    return {
        Collective.ALL_REDUCE: all_reduce,
        Collective.REDUCE_SCATTER: reduce_scatter,
        Collective.ALL_GATHER: all_gather,
    }
