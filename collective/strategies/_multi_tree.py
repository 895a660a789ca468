"""All-reduce on one tree per host, so that no master is the root of everything.

Each *graph* lays the same shape over the masters, rotated to start at another host, and carries one
block. In every graph a master also serves the other ranks of its host.

      block 0          block 1          block 2
       [0-1]            [2-3]            [4-5]
       /   |            /   |            /   |
    [2-3] [4-5]      [4-5] [0-1]      [0-1] [2-3]
"""

from functools import lru_cache

from kungfu.collective.strategies._hosts import Hosts, ranks_by_host
from kungfu.collective.strategies._plan import Collective, Plan, PlanFunction
from kungfu.collective.strategies._steps import copy
from kungfu.collective.strategies._topologies import Shape
from kungfu.collective.strategies._tree import Edge, Tree, build_tree, reduce_steps, spread_steps

# A master's steps grow as graphs x ranks on its host, which is quadratic when one large host joins
# many small ones. A host with over this many times the average number of ranks thins the graphs.
_MOST_UNEVEN = 4


@lru_cache(maxsize=32)
def _tree_of_positions(shape: Shape, count: int) -> Tree:
    return build_tree((0, *map(shape, range(1, count))), 0)


def _edges_at(shape: Shape, hosts: Hosts, rank: int, graphs: int) -> list[Edge]:
    groups = ranks_by_host(hosts)
    count = len(groups)
    tree = _tree_of_positions(shape, count)
    host = next(index for index, group in enumerate(groups) if rank in group)
    master, *followers = groups[host]
    edges = []
    for block in range(graphs):
        rotation = block * count // graphs
        position = (host - rotation) % count
        if rank != master:
            edges.append(Edge(0, position, rank, block, master, True))
            continue
        edges += [Edge(0, position, follower, block, master, True) for follower in followers]
        for lower in tree.children[position] + ((position,) if position else ()):
            child_group = groups[(lower + rotation) % count]
            parent = groups[(tree.parents[lower] + rotation) % count][0]
            is_leaf = len(child_group) == 1 and not tree.children[lower]
            edges.append(
                Edge(1 + tree.heights[lower], lower, child_group[0], block, parent, is_leaf)
            )
    return sorted(edges)


def rotated_all_reduce(shape: Shape) -> dict[Collective, PlanFunction]:
    def all_reduce(collective: Collective, hosts: Hosts, rank: int, root: int) -> Plan:
        if len(hosts) == 1:
            return Plan(1, (copy(0),))
        groups = ranks_by_host(hosts)
        graphs = min(len(groups), _MOST_UNEVEN * len(hosts) // max(map(len, groups)))
        edges = _edges_at(shape, hosts, rank, graphs)
        return Plan(graphs, (*reduce_steps(edges, rank), *spread_steps(edges, rank)))

    return {Collective.ALL_REDUCE: all_reduce}
