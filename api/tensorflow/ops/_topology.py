"""Ops on trees of ranks. A tree lists each rank's parent, and a root is its own."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

import kungfu
from kungfu import Group, monitors
from kungfu._core import join_world
from kungfu.python._throughput import timed_all_reduce
from kungfu.tensorflow._host_calls._collectives import as_tensor
from kungfu.tensorflow._host_calls._graph import host_tensor

__all__ = [
    "get_neighbour_mask",
    "global_minimum_spanning_tree",
    "monitored_all_reduce",
    "set_tree",
    "subset_all_reduce",
]

# A group costs connections and shared memory, so each world keeps those of its last few forests.
_KEPT_FORESTS = 4
_groups: WeakKeyDictionary[Group, dict[tuple[int, ...], Group]] = WeakKeyDictionary()


def set_tree(tree: Any) -> Any:
    """Makes later calls use this tree. Every rank must pass the same."""

    def switch(parents: Any) -> bool:
        kungfu.set_strategy(parents.tolist())
        return True

    return host_tensor(switch, [tree], tf.bool)


def subset_all_reduce(t: Any, topology: Any, op: str = "sum") -> Any:
    """Reduces within each tree of the forest `topology`. Every rank must pass the same forest."""
    t = as_tensor(t)
    return host_tensor(
        lambda x, parents: _group_on(parents).all_reduce(x, op=op), [t, topology], t.dtype, t.shape
    )


def monitored_all_reduce(t: Any, tree: Any = None, op: str = "sum") -> Any:
    """An all-reduce, along `tree` if given, that `kungfu.python.calc_stats` counts."""
    t = as_tensor(t)

    def timed(x: Any, *parents: Any) -> Any:
        group = _group_on(parents[0]) if parents and parents[0].size else join_world()
        if group.size() != kungfu.size():
            raise ValueError("tree must have one root. For several, use subset_all_reduce.")
        return timed_all_reduce(group, x, op)

    return host_tensor(timed, [t] if tree is None else [t, tree], t.dtype, t.shape)


def global_minimum_spanning_tree(self_weights: Any) -> Any:
    """The tree's edges, as (parent, child). Every rank passes its cost of reaching each rank."""

    def edges(costs: Any) -> Any:
        parents = monitors.minimum_spanning_tree(costs)
        return np.column_stack([parents, range(len(parents))])[1:]

    return host_tensor(edges, [self_weights], tf.int32, [None, 2])


def get_neighbour_mask(edges: Any) -> Any:
    """For each rank, whether one of `edges`, which are pairs of ranks, joins it to this one."""

    def mask(edges: Any) -> Any:
        pairs, own = edges.reshape(-1, 2), kungfu.rank()
        neighbours = [*pairs[pairs[:, 0] == own, 1], *pairs[pairs[:, 1] == own, 0]]
        return np.isin(range(kungfu.size()), neighbours)

    return host_tensor(mask, [edges], tf.bool, [None])


def _group_on(forest: Any) -> Group:
    """The group of this rank's tree, which reduces along that tree's edges."""
    world = join_world()
    parents = tuple(np.ravel(forest).tolist())
    roots = _roots(parents, world.size())
    if not world.consensus(str(parents)):
        raise kungfu.MismatchError(
            f"The ranks passed different trees: rank {world.rank()} has {list(parents)}."
        )
    known = _groups.setdefault(world, {})
    if parents not in known:
        if len(known) == _KEPT_FORESTS:
            known.pop(next(iter(known))).close()
        for root in sorted(set(roots)):
            members = [rank for rank, its_root in enumerate(roots) if its_root == root]
            if group := world.new_group(members):
                group.set_strategy([members.index(parents[rank]) for rank in members])
                known[parents] = group
    return known[parents]


def _roots(parents: tuple[int, ...], size: int) -> list[int]:
    if len(parents) == size and all(type(p) is int and 0 <= p < size for p in parents):
        roots = list(parents)
        for _ in range(size.bit_length()):
            roots = [roots[root] for root in roots]
        if all(parents[root] == root for root in roots):
            return roots
    raise ValueError(
        f"{list(parents)} is not a forest of {size} ranks. List each rank's parent, with each "
        "root as its own, and no cycle."
    )
