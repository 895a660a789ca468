"""Trees as pure functions.

A *shape* gives the parent of each position after 0, the top. A *topology* lays shapes over the
ranks with `root` at the top, and returns every rank's parent; the root is its own parent.
"""

from collections.abc import Callable, Sequence
from functools import partial

from kungfu.collective.strategies._hosts import Hosts, host_by_host, ranks_by_host

Parents = tuple[int, ...]
Shape = Callable[[int], int]
Topology = Callable[[Hosts, int], Parents]


#      0
#   / / \ \
#  1 2   3 4
def star_shape(position: int) -> int:
    return 0


#  0 - 1 - 2 - 3
def chain_shape(position: int) -> int:
    return position - 1


#       0
#     /   \
#    1     2
#   / \   / \
#  3   4 5   6
def binary_shape(position: int) -> int:
    return (position - 1) // 2


#     0
#   / | \
#  1  2  4
#     |  | \
#     3  5  6
#           |
#           7
def binomial_shape(position: int) -> int:
    return position & (position - 1)


def _lay_out(size: int, *parts: tuple[Shape, Sequence[int]]) -> Parents:
    parents = list(range(size))
    for shape, ranks in parts:
        for position in range(1, len(ranks)):
            parents[ranks[position]] = ranks[shape(position)]
    return tuple(parents)


def _in_rank_order(shape: Shape, hosts: Hosts, root: int) -> Parents:
    return _lay_out(len(hosts), (shape, [*range(root, len(hosts)), *range(root)]))


def _in_two_levels(among_masters: Shape, within_host: Shape, hosts: Hosts, root: int) -> Parents:
    groups = ranks_by_host(hosts, root)
    masters = [group[0] for group in groups]
    local_parts = [(within_host, group) for group in groups]
    return _lay_out(len(hosts), (among_masters, masters), *local_parts)


star = partial(_in_rank_order, star_shape)
binary_tree = partial(_in_rank_order, binary_shape)


#  [0 - 2] - [1 - 3]      Brackets are hosts.
def chain(hosts: Hosts, root: int) -> Parents:
    return _lay_out(len(hosts), (chain_shape, host_by_host(hosts, root)))


#          [0 - 1]
#       /     |     \
#  [2 - 3] [4 - 5] [6 - 7]
star_of_stars = partial(_in_two_levels, star_shape, star_shape)

#      [0 - 1]
#      /     \
#  [2 - 3] [4 - 5]
#     |
#  [6 - 7]
binary_tree_of_stars = partial(_in_two_levels, binary_shape, star_shape)

# As above, but a master has O(log n) peers however many ranks its host has.
binary_tree_of_binomial_trees = partial(_in_two_levels, binary_shape, binomial_shape)

#      [0 - 1]
#      /     \
#  [2 - 3] [4 - 5]
#             |
#          [6 - 7]
binomial_tree = partial(_in_two_levels, binomial_shape, binomial_shape)


#    0                    2
#   / \     root 2        |
#  1   2    ------>       0
#                         |
#                         1
def rerooted(parents: Parents, root: int) -> Parents:
    """The same edges, with those between `root` and the old root turned round."""
    turned = list(parents)
    turned[root] = rank = root
    while parents[rank] != rank:
        turned[parents[rank]] = rank
        rank = parents[rank]
    return tuple(turned)
