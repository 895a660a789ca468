"""Collectives on trees: values are reduced towards the root, and spread along the same edges back.

A rank sorts its edges by a key that both ends of an edge compute alike, and that grows towards the
root. All ranks thus follow one global order, which keeps streams matched and rules out deadlock,
even with many trees at once. Spreading uses that order backwards: the tallest subtree goes first.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from kungfu.collective.strategies._hosts import Hosts
from kungfu.collective.strategies._plan import Buffer, Collective, Plan, PlanFunction, Step
from kungfu.collective.strategies._steps import INPUT, OUTPUT, SCRATCH, copy, receive, reduce, send
from kungfu.collective.strategies._topologies import Parents, Topology


class Tree(NamedTuple):
    parents: Parents
    children: tuple[tuple[int, ...], ...]  # lowest subtree first
    heights: tuple[int, ...]  # 0 for a leaf


class Edge(NamedTuple):
    """One hop of a block's tree. The order of the fields is the order of the hops."""

    level: int  # greater than that of every edge below the child
    turn: int  # staggers the edges of one level
    child: int
    block: int
    parent: int
    child_is_leaf: bool


def build_tree(parents: Parents, root: int) -> Tree:
    children: list[list[int]] = [[] for _ in parents]
    for rank, parent in enumerate(parents):
        if rank != root:
            children[parent].append(rank)
    top_down = [root]
    for rank in top_down:
        top_down.extend(children[rank])
    heights = [0] * len(parents)
    for rank in reversed(top_down[1:]):
        heights[parents[rank]] = max(heights[parents[rank]], heights[rank] + 1)
    lowest_first = tuple(tuple(sorted(ranks, key=heights.__getitem__)) for ranks in children)
    return Tree(parents, lowest_first, tuple(heights))


def reduce_steps(edges: list[Edge], rank: int) -> list[Step]:
    """Takes the sorted edges at `rank`. Leaves each block finished in the OUTPUT of its root."""
    last_edge = {edge.block: edge for edge in edges}
    location: dict[int, Buffer] = {}
    steps = []
    for edge in edges:
        wire = INPUT if edge.child_is_leaf else SCRATCH
        if edge.child == rank:
            steps.append(send(edge.block, edge.parent, wire))
        else:
            source = location.get(edge.block, INPUT)
            target = location[edge.block] = OUTPUT if edge is last_edge[edge.block] else SCRATCH
            steps.append(reduce(edge.block, edge.child, wire, source, target))
    return steps


def spread_steps(edges: list[Edge], rank: int, input_root: int | None = None) -> list[Step]:
    """Takes the sorted edges at `rank`. Every rank but `input_root` sends from its OUTPUT."""
    steps = []
    for edge in reversed(edges):
        wire = INPUT if edge.parent == input_root else OUTPUT
        if edge.parent == rank:
            steps.append(send(edge.block, edge.child, wire))
        else:
            steps.append(receive(edge.block, edge.parent, wire, OUTPUT))
    return steps


@lru_cache(maxsize=32)
def _tree_of(topology: Topology, hosts: Hosts, root: int) -> Tree:
    return build_tree(topology(hosts, root), root)


def _edges_at(tree: Tree, rank: int) -> list[Edge]:
    lower_ends = tree.children[rank] + (() if tree.parents[rank] == rank else (rank,))
    return [
        Edge(tree.heights[child], 0, child, 0, tree.parents[child], not tree.children[child])
        for child in lower_ends
    ]


def _descendants(tree: Tree, rank: int) -> Iterator[tuple[int, int]]:
    """Each rank below `rank`, with the child that leads to it, in the order that they gather."""
    for child in tree.children[rank]:
        pending = [child]
        while pending:
            descendant = pending.pop()
            yield descendant, child
            pending.extend(reversed(tree.children[descendant]))


def elementwise_plans(topology: Topology, top: int = 0) -> dict[Collective, PlanFunction]:
    """all_reduce (rooted at `top`), reduce and broadcast, each as a single block."""

    def plan(collective: Collective, hosts: Hosts, rank: int, root: int) -> Plan:
        if len(hosts) == 1:
            return Plan(1, (copy(0),))
        if collective == Collective.ALL_REDUCE:
            edges = _edges_at(_tree_of(topology, hosts, top), rank)
            return Plan(1, (*reduce_steps(edges, rank), *spread_steps(edges, rank)))
        edges = _edges_at(_tree_of(topology, hosts, root), rank)
        if collective == Collective.REDUCE:
            return Plan(1, tuple(reduce_steps(edges, rank)))
        steps = spread_steps(edges, rank, input_root=root)
        return Plan(1, (*steps, copy(0)) if rank == root else tuple(steps))

    return dict.fromkeys((Collective.ALL_REDUCE, Collective.REDUCE, Collective.BROADCAST), plan)


def gather_and_scatter_plans(topology: Topology) -> dict[Collective, PlanFunction]:
    """Block r travels between rank r and the root, through the SCRATCH of the ranks between."""

    def gather(collective: Collective, hosts: Hosts, rank: int, root: int) -> Plan:
        tree = _tree_of(topology, hosts, root)
        parent = tree.parents[rank]
        steps = [copy(rank) if rank == root else send(rank, parent, INPUT)]
        for block, child in _descendants(tree, rank):
            wire = INPUT if block == child else SCRATCH
            if rank == root:
                steps.append(receive(block, child, wire, OUTPUT))
            else:
                steps += receive(block, child, wire, SCRATCH), send(block, parent, SCRATCH)
        return Plan(len(hosts), tuple(steps))

    def scatter(collective: Collective, hosts: Hosts, rank: int, root: int) -> Plan:
        tree = _tree_of(topology, hosts, root)
        parent = tree.parents[rank]
        wire = INPUT if parent == root else SCRATCH
        steps = []
        for block, child in reversed(list(_descendants(tree, rank))):
            if rank == root:
                steps.append(send(block, child, INPUT))
            else:
                steps += receive(block, parent, wire, SCRATCH), send(block, child, SCRATCH)
        steps.append(copy(rank) if rank == root else receive(rank, parent, wire, OUTPUT))
        return Plan(len(hosts), tuple(steps))

    return {Collective.GATHER: gather, Collective.SCATTER: scatter}
